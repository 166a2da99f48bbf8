"""The ServerApp and the ClientApp.

Flower starts a process for every message, so each function imports what it needs: answering the
query for a name does not load torch.
"""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from dpzv.errors import InputError
from dpzv.flower import messages
from dpzv.flower.messages import NAME_KEY, Outcome, RunFailed, hide_traceback, show_failure
from dpzv.report.terminal import logged_progress, show_logs

server_app = ServerApp()
client_app = ClientApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    from dpzv.flower.keys import RunKeys
    from dpzv.flower.run import run_server

    show_logs(stamped=True)
    hide_traceback()
    try:
        run_server(grid, RunKeys.parse(context.run_config))
    except RunFailed:
        raise
    except Exception as error:
        show_failure(error)
        raise RunFailed from None


@client_app.query()
def give_name(message: Message, context: Context) -> Message:
    return messages.answer(message, str(context.node_config.get(NAME_KEY, "")))


@client_app.train()
def take_part(message: Message, context: Context) -> Message:
    """The node config alone sets the client up. It never reads the run config."""
    from dpzv.flower.keys import NodeKeys
    from dpzv.vertical.deployment import join

    show_logs(stamped=True)
    try:
        node = NodeKeys.parse(context.node_config)
        offered, resume = messages.read_launch(message)
        config, report = node.load(offered), logged_progress(node.name)
        join(config, node.name, node.folder, node.endpoint(), resume, report=report)
    except Exception as error:  # Flower would send its text to the server
        show_failure(error)
        bad_input = isinstance(error, InputError)
        return messages.answer(message, Outcome.BAD_INPUT if bad_input else Outcome.FAILED)
    return messages.answer(message, Outcome.FINISHED)
