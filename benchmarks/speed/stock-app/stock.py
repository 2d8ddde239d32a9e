"""FedAvg as Flower's tutorials write it, with one node for each client, on exported work."""

import json
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

server_app = ServerApp()
client_app = ClientApp()


def load(context):
    """Kept on torch, as Flower sends this module to its actors anew with each message."""
    if not hasattr(torch, "work"):
        torch.work = torch.load(Path(context.run_config["work"], "work.pt"), weights_only=False, mmap=True)
    return torch.work


@server_app.main()
def main(grid, context):
    work, ends = load(context), []
    nodes = len(work["rows"])
    FedAvg(fraction_evaluate=0, min_train_nodes=nodes, min_available_nodes=nodes).start(
        grid,
        ArrayRecord(work["model"].state_dict()),
        len(work["cohorts"]),
        evaluate_fn=lambda number, arrays: ends.append(time.time()),
    )
    Path(context.run_config["work"], "ends.json").write_text(json.dumps(ends[1:]))


@client_app.train()
def train(message, context):
    torch.set_num_threads(1)
    work = load(context)
    model, (x, y) = work["model"].train(), list(work["rows"].values())[int(context.node_config["partition-id"])]
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=work["lr"])
    for batch in torch.randperm(len(x)).split(work["batch"]):
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(x)})}
    return Message(RecordDict(content), reply_to=message)
