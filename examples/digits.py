"""Handwritten digits: check the gradient, train, and plot the weights of each hidden unit."""

from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import headstart

MAX_PIXEL_VALUE = 16

pixels, labels = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(
    pixels / MAX_PIXEL_VALUE, labels, random_state=0
)

network = headstart.Network([64, 25, 10], activation="sigmoid", output="sigmoid", l2=1.0, seed=0)
relative_error = network.check_gradient(X_train, y_train)
print(f"Backpropagation differs from the numerical gradient by {relative_error:.1e}")
assert relative_error < 1e-7

network.fit(X_train, y_train)
accuracy = (network.predict(X_test) == y_test).mean()
print(f"Test accuracy: {accuracy:.1%}")
assert accuracy > 0.95
network.history.plot("digits_cost.png")

# Row i of the first matrix is unit i's bias, then its weight on each of the 8×8 pixels.
weight_images = network.weights[0][:, 1:].reshape(-1, 8, 8)
figure = Figure(figsize=(5, 5), layout="constrained")
for axes, weight_image in zip(figure.subplots(5, 5).flat, weight_images, strict=True):
    max_abs = abs(weight_image).max()
    axes.imshow(weight_image, cmap="RdBu_r", vmin=-max_abs, vmax=max_abs)
    axes.set_axis_off()
figure.savefig("digits_hidden_units.png")
print("Saved digits_cost.png and digits_hidden_units.png")
