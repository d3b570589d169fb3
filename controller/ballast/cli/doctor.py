"""`ballast doctor`"""

import time
from typing import Annotated

import typer

from ballast.cli.fleets import contents_of
from ballast.cli.options import Context, Format, Kubeconfig, Namespace, Output, show
from ballast.model.errors import BadInput

File = Annotated[
    str | None,
    typer.Argument(
        metavar="[FILE]",
        help="kubectl's output; - is standard input. Default: the live cluster.",
        show_default=False,
    ),
]


def doctor(
    file: File = None,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    namespace: Namespace = None,
) -> None:
    """Find what would keep Ballast from working, and how to mend it. Changes nothing."""
    from ballast.discovery.offline import snapshot_of
    from ballast.planning.whatif.doctor.diagnose import diagnose
    from ballast.planning.whatif.doctor.patient import Shell, Surroundings
    from ballast.views.diagnosis import diagnosis_text

    if file is None:
        from ballast.cli.examine import examine
        from ballast.cli.live import with_api

        snapshot, around = with_api(kubeconfig, context, namespace, examine)
    else:
        with contents_of(file) as found:
            if not isinstance(found, list):
                raise BadInput(
                    "it lists clusters, but not the controller or the Secrets. Give doctor "
                    "kubectl's output, or give this file to `ballast plan`"
                )
            snapshot, around = snapshot_of(found, namespace), Surroundings()
    shell = Shell(snapshot.namespace, context, kubeconfig)
    diagnosis = diagnose(snapshot, around, shell, time.time())
    show(output, diagnosis, lambda: diagnosis_text(diagnosis))
    raise typer.Exit(0 if diagnosis.ok else 1)
