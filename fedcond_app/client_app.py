"""The ClientApp."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedcond_app.config.settings import Settings
from fedcond_app.hosting.host import Host
from fedcond_app.hosting.node import answer_envelope

app = ClientApp()


@app.train()
def answer(message: Message, context: Context) -> Message:
    """Answer an envelope, which may hold queries and evaluations as well as training."""
    return answer_envelope(message, context, Settings, Host)
