"""Learn XOR, which needs a hidden layer, with plain gradient descent and with the defaults."""

import headstart

X = [[0, 0], [0, 1], [1, 0], [1, 1]]
y = [0, 1, 1, 0]

classic_network = headstart.Network([2, 4, 1], activation="sigmoid", init="uniform", seed=0)
classic_network.fit(X, y, optimizer="gd", learning_rate=2.0, steps=3000)
default_network = headstart.Network([2, 4, 1], seed=0).fit(X, y, steps=100)

for name, network in (("gradient descent", classic_network), ("defaults", default_network)):
    history = network.history
    print(
        f"{name}: cost {history.cost[0]:.3f} to {history.cost[-1]:.3f} in {history.last_step} steps"
    )
    print("  outputs", network.forward(X).ravel().round(3))
    assert network.predict(X).tolist() == y
