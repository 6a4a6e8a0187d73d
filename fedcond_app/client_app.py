"""The ClientApp."""

from flwr.clientapp import ClientApp

from fedcond_app.client.flower_node import answer_envelope

app = ClientApp()
app.train()(answer_envelope)  # an envelope may hold queries and evaluations too
