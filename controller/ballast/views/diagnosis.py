"""A diagnosis as text. Commands are never wrapped, so that they can be pasted."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ballast.model.diagnosis import Diagnosed, Diagnosis, Severity
from ballast.model.words import counted
from ballast.views.text import printable, table, wrapped

MOST_OF_A_REASON, MOST_LINES = 5, 12
_REST = "which -o yaml lists"


def _listed(title: str, lines: Sequence[str], limit: int) -> Iterator[str]:
    rest = [f"# ... and {len(lines) - limit:,} more, {_REST}"] if len(lines) > limit else []
    for number, line in enumerate([*lines[:limit], *rest]):
        yield f"  {'' if number else title:6}{printable(line)}"


def _finding(each: Diagnosed) -> str:
    return "\n".join(
        [
            printable(f"{each.severity.upper()} {each.reason}: {each.about}"),
            wrapped(each.message, "  "),
            *_listed("Seen:", each.evidence, MOST_OF_A_REASON),
            *_listed("Fix:", each.fix, MOST_LINES),
        ]
    )


def _verdict(diagnosis: Diagnosis) -> str:
    counts = Counter(each.severity for each in diagnosis.findings)
    tally = ", ".join(counted(counts[each], each) for each in Severity if counts[each])
    verdict = "Nothing" if diagnosis.ok else "Something"
    return f"{verdict} would keep Ballast from working" + (f": {tally}." if tally else ".")


def diagnosis_text(diagnosis: Diagnosis) -> str:
    facts = [[f"{topic}:", text] for topic, text in diagnosis.seen.items()]
    parts, shown = [table(["Namespace:", diagnosis.namespace], facts)], Counter[str]()
    for each in diagnosis.findings:
        shown[each.reason] += 1
        if shown[each.reason] <= MOST_OF_A_REASON:
            parts.append(_finding(each))
    parts += [
        printable(f"... and {count - MOST_OF_A_REASON:,} more of {reason}, {_REST}")
        for reason, count in shown.items()
        if count > MOST_OF_A_REASON
    ]
    unchecked = [f"Not checked: {each}." for each in diagnosis.not_checked]
    return "\n\n".join([*parts, "\n".join([*unchecked, _verdict(diagnosis)])])
