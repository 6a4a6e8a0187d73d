"""fedcond's IFCA under Flower's own `Strategy.start`."""

import time

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from task import accuracy, load_data, make_net

import fedcond

client = ClientApp()
server = ServerApp()


def client_half(message: Message, context: Context) -> fedcond.Client:
    server_round = int(message.content.config_records["config"]["server-round"])
    learner = fedcond.TorchLearner(
        make_net(), *load_data(context), lr=0.1, server_round=server_round
    )
    return fedcond.Ifca.Client(learner)


@client.train()
def train(message: Message, context: Context) -> Message:
    return Message(client_half(message, context).train(message.content), reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    weights = client_half(message, context).personalise(message.content)
    net, (x, y) = make_net(), load_data(context, test=True)
    net.load_state_dict(fedcond.to_record(weights).to_torch_state_dict())
    metrics = MetricRecord({"accuracy": accuracy(net, x, y), "num-examples": len(y)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def new_start(draw: int) -> fedcond.Weights:
    return {name: tensor.numpy() for name, tensor in make_net().state_dict().items()}


@server.main()
def main(grid: Grid, context: Context) -> None:
    while len(list(grid.get_node_ids())) < 2:  # nodes are still registering when this starts
        time.sleep(0.5)
    rounds = int(context.run_config["rounds"])
    strategy = fedcond.Ifca(fedcond.Federation(new_start=new_start), models=2)
    result = strategy.start(grid, ArrayRecord(make_net().state_dict()), rounds)
    print(f"final accuracy: {result.evaluate_metrics_clientapp[rounds]['accuracy']:.3f}")
