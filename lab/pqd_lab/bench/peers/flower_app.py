"""The product's network and local training as a Flower app. It imports no more than that needs."""

from pathlib import Path

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from pqd_lab.bench.peers.flower_work import save_weights, train_site
from pqd_shared.model.registry import DEFAULT_NETWORK, load_network

client, server = ClientApp(), ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    (base,) = message.content.array_records["arrays"].to_numpy_ndarrays()
    round_number = message.content.config_records["config"]["server-round"]
    assert isinstance(round_number, int)
    directory, rounds = Path(str(context.node_config["data"])), int(context.run_config["rounds"])
    weights, samples = train_site(directory, base, round_number, rounds)
    reply = RecordDict({"arrays": ArrayRecord([weights]), "metrics": MetricRecord({"num-examples": samples})})
    return Message(reply, reply_to=message)


@server.main()
def serve(grid: Grid, context: Context) -> None:
    sites, rounds = int(context.run_config["sites"]), int(context.run_config["rounds"])
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=sites, min_available_nodes=sites)
    start = ArrayRecord([load_network(DEFAULT_NETWORK).load_pretrained_weights()])
    result = strategy.start(grid, start, rounds)
    save_weights(Path(str(context.run_config["out"])), *result.arrays.to_numpy_ndarrays())
