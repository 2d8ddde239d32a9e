from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

import fedunlearn  # added
from quickstart import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context):
    config = context.run_config
    strategy = FedAvg(fraction_evaluate=0.0)
    strategy = fedunlearn.wrap(strategy, out=config["out"], settings={"serve": config["serve"]})  # added
    result = strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(task.make_net().state_dict()),
        train_config=ConfigRecord({"lr": config["learning-rate"]}),
        num_rounds=config["num-server-rounds"],
        evaluate_fn=evaluate,
    )
    print(dict(evaluate(0, result.arrays)))


def evaluate(server_round: int, arrays: ArrayRecord):
    net = task.make_net()
    net.load_state_dict(arrays.to_torch_state_dict())
    return MetricRecord(task.score(net))
