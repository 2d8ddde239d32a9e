from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import fedunlearn  # added
from quickstart import task

app = ClientApp()
fedunlearn.identify(app)  # added


@app.train()
def train(msg: Message, context: Context):
    net = task.make_net()
    net.load_state_dict(msg.content["arrays"].to_torch_state_dict())
    loader = task.load_data(context.node_config["partition-id"], context.node_config["num-partitions"])
    loss = task.train(net, loader, msg.content["config"]["lr"])
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(loader.dataset)})
    return Message(RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics}), reply_to=msg)
