"""Flower's deprecated runtime, which keeps one process for each site and so is the faster of its two.

Run as a module: `server ADDRESS ROUNDS SITES OUT` or `client ADDRESS ROUNDS DATA`.
"""

import sys
from pathlib import Path

from flwr.client import NumPyClient, start_client
from flwr.common import NDArrays, Scalar, ndarrays_to_parameters

from pqd_lab.bench.peers.flower_work import save_weights, train_site
from pqd_shared.model.registry import DEFAULT_NETWORK, load_network


class _Client(NumPyClient):
    def __init__(self, directory: Path, rounds: int) -> None:
        self._directory, self._rounds = directory, rounds

    def fit(self, parameters: NDArrays, config: dict[str, Scalar]) -> tuple[NDArrays, int, dict[str, Scalar]]:
        weights, samples = train_site(self._directory, parameters[0], int(config["round"]), self._rounds)
        return [weights], samples, {}


def _serve(address: str, rounds: int, sites: int, weights_path: Path) -> None:
    from flwr.server import ServerConfig, start_server
    from flwr.server.strategy import FedAvg

    def save_final_weights(round_number: int, arrays: NDArrays, _: dict[str, Scalar]) -> None:
        if round_number == rounds:
            save_weights(weights_path, arrays[0])

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=sites,
        min_available_clients=max(sites, 2),
        on_fit_config_fn=lambda round_number: {"round": round_number},
        evaluate_fn=save_final_weights,
        initial_parameters=ndarrays_to_parameters([load_network(DEFAULT_NETWORK).load_pretrained_weights()]),
    )
    start_server(server_address=address, config=ServerConfig(rounds), strategy=strategy)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["server", address, rounds, sites, weights_path]:
            _serve(address, int(rounds), int(sites), Path(weights_path))
        case ["client", address, rounds, data]:
            client = _Client(Path(data), int(rounds)).to_client()
            start_client(server_address=address, client=client, insecure=True)
