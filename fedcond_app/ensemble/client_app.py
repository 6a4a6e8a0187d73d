"""The ensemble's ClientApp."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedcond_app.ensemble.host import TreeHost
from fedcond_app.ensemble.settings import EnsembleSettings
from fedcond_app.hosting.node import answer_envelope

app = ClientApp()


@app.train()
def answer(message: Message, context: Context) -> Message:
    return answer_envelope(message, context, EnsembleSettings, TreeHost)
