"""A Flower app with its own training loop and a stock strategy. Marked lines add conditioning."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAdam
from task import accuracy, load_data, make_net

import fedcond  # +

client = ClientApp()
server = ServerApp()


def received_net(message: Message, context: Context) -> torch.nn.Module:
    net = fedcond.condition(make_net(), shape_head=True)  # +
    net.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    if "sketch" not in context.state:  # +
        x, y = load_data(context)  # +
        sketch = fedcond.sketch(fedcond.Evidence(x.numpy(), y.numpy(), 10, centre=0.3))  # +
        context.state["sketch"] = ArrayRecord([sketch])  # +
    fedcond.set_vector(net, context.state.array_records["sketch"].to_numpy_ndarrays()[0])  # +
    return net


@client.train()
def train(message: Message, context: Context) -> Message:
    net, (x, y) = received_net(message, context), load_data(context)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    for batch in torch.randperm(len(y)).split(32):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(y)})
    content = RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    net, (x, y) = received_net(message, context), load_data(context, test=True)
    metrics = MetricRecord({"accuracy": accuracy(net, x, y), "num-examples": len(y)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    rounds = int(context.run_config["rounds"])
    net = fedcond.condition(make_net(), shape_head=True)  # +
    strategy = FedAdam(eta=0.01, beta_1=0.8, beta_2=0.95, tau=1e-5)  # +
    result = strategy.start(grid, ArrayRecord(net.state_dict()), rounds)
    print(f"final accuracy: {result.evaluate_metrics_clientapp[rounds]['accuracy']:.3f}")
