"""One run, from the server's side: find the SuperNodes, launch their clients, and serve."""

from flwr.serverapp import Grid

from dpzv.cli.summaries import show_result
from dpzv.cli.terminal import logged_progress, say
from dpzv.config import SERVER
from dpzv.errors import RunError
from dpzv.flower.dismissal import dismiss
from dpzv.flower.failures import RunFailed, show_failure
from dpzv.flower.keys import RunKeys
from dpzv.flower.launches import Launches
from dpzv.flower.roll_call import find_nodes
from dpzv.runs.directory import RESULT_FILE, holds_run, require_usable
from dpzv.runs.process import Interrupted, interruptible
from dpzv.runs.progress import Progress
from dpzv.vertical.deployment import serve

_DISMISSAL_SECONDS = 60.0


def conduct(grid: Grid, keys: RunKeys) -> None:
    config, endpoint, out = keys.load(), keys.endpoint(), keys.folder
    require_usable(out, SERVER, keys.resume)  # before the wait, which may be long
    nodes = find_nodes(grid, config.client_names, keys.wait)
    show_progress = logged_progress()

    def report(progress: Progress) -> None:
        launches.note(progress)
        show_progress(progress)

    # `flwr stop` arrives as a signal, and Flower's own handler would end the process within 5 s.
    with interruptible(), Launches(grid, nodes, config, keys.resume) as launches:
        try:
            result = serve(
                config,
                out,
                endpoint,
                keys.resume,
                report=report,
                announce=lambda _: launches.start(),
                watch=launches.check,
            )
        except (Exception, Interrupted) as caught:
            error = caught if isinstance(caught, Exception) else RunError("the run was stopped")
            show_failure(error)  # now, since a client may take long to hear of it
            if isinstance(error, RunError) and holds_run(out, SERVER):
                say("To go on from here, start the run again with resume=true.")
            dismiss(endpoint, config.client_names, lambda: launches.running, _DISMISSAL_SECONDS)
            raise RunFailed from None
    show_result(result)
    say(f"The result is in {out / RESULT_FILE}")
