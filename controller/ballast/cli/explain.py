from typing import Annotated

import typer

from ballast.cli.options import Context, Format, Kubeconfig, Namespace, Output, show, tell


def explain(
    cluster: Annotated[str, typer.Argument(help="A cluster's name, server URL or Secret.")],
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    namespace: Namespace = None,
    output: Output = Format.TABLE,
) -> None:
    """Say where a cluster runs, where it should, and what stands in the way."""
    from ballast.cli import live
    from ballast.views.documents import cluster_document
    from ballast.views.explanation import explanation

    report = live.with_api(kubeconfig, context, namespace, live.read_plan)
    found = live.find_cluster(report, cluster)
    if report.stale:
        tell(f"warning: {report.staleness}")
    show(output, cluster_document(found), lambda: explanation(found))
