"""The constants of `auto`, tuned for the time that training takes to reach a target loss."""

# --- All layers ---

# The standard deviation of tokens and feature maps. Below 1, each optimizer step has more effect.
TARGET_ACTIVATION_STD = 0.5

# --- Projections, which use no targets ---

# A residual branch's output is `gain / √depth` times its skip connection, up to a maximum, so
# that the sum of all branches does not dominate it.
RESIDUAL_GAIN = 1.0
PER_POSITION_RESIDUAL_GAIN = 1.8
MAX_RESIDUAL_FRACTION = 0.8
# Partial whitening of a projection: its damping, and the range of the number of damped axes.
PROJECTION_DAMPING = 0.4
MIN_PROJECTION_AXES = 16
MAX_PROJECTION_AXES = 128
# The standard deviation of a per-position projection that is not the input layer.
HIDDEN_PROJECTION_STD = 0.7
# Added to each principal variance before whitening, so that noise axes are not amplified.
INPUT_PCA_EPSILON = 0.01
HIDDEN_PCA_EPSILON = 0.1

# --- Linear layers ---

# The pre-activation range over which each activation is nonlinear, relative to ReLU and tanh.
ACTIVATION_SCALES = {"sigmoid": 2.0, "gelu": 1.5, "silu": 2.0}
# The standard deviation of the pre-activations.
INPUT_LAYER_STD = 0.5
HIDDEN_LAYER_STD = 0.4
# Layers up to this wide select their units from a pool. Wider ones train no faster with selection.
MAX_SELECTED_UNITS = 64
CANDIDATE_POOL_SIZE = 256
# The ridge penalty of the selection, on the summed squared error.
SELECTION_PENALTY = 30
# Bounds the cost of the discriminant directions with many outputs.
MAX_TARGET_COLUMNS = 64
# Rows from which the whitening is estimated.
WHITENING_ROWS = 1024
# No pre-activation of the sample exceeds this many standard deviations, to limit outliers.
MAX_PRE_ACTIVATION_SCORE = 6
# A unit along a direction of low variance needs large weights, which amplify the gradients of the
# layers below. Its weights are at most this multiple of those for a direction of average variance.
# As (input layer, hidden layer). Selected units are strongly correlated, so their gains add up.
MAX_GAINS = (1.0, 0.55)
MAX_CANDIDATE_GAINS = (0.8, 0.35)
# A unit's activation threshold is a fraction of a data point's clipped standard score.
MAX_ANCHOR_SCORE = 2.0
ANCHOR_FRACTION = 0.6
CANDIDATE_ANCHOR_FRACTION = 1.2
# Rectifier thresholds are raised, which makes units sparser and so less correlated. In the input
# layer the shift is scaled by `1 - OVERCOMPLETENESS_SLOPE * √(in_features / out_features)`.
INPUT_THRESHOLD_SHIFT = 0.8
HIDDEN_THRESHOLD_SHIFT = 0.2
OVERCOMPLETENESS_SLOPE = 1.5
# Whitening of the random directions, as (damping, max_axes). Candidates are whitened more,
# because selection discards the poor ones.
CANDIDATE_WHITENING = (0.03, 64)
INPUT_WHITENING = (1.5, 64)
HIDDEN_WHITENING = (3.0, 16)
# The fractions of units along (linear discriminants, single input columns); the rest are random.
CANDIDATE_DIRECTION_FRACTIONS = (0.5, 0.2)
DIRECTION_FRACTIONS = (0.15, 0.55)
# Discriminants are solved exactly up to this many inputs, and approximated by whitening beyond.
MAX_DISCRIMINANT_FEATURES = 512
MIN_DISCRIMINANT_PENALTY = 0.003
# Hidden layers preserve their input in networks at least this deep and wide.
MIN_IDENTITY_DEPTH = 4
MIN_IDENTITY_FEATURES = 32
# Mirrored layers whiten, which makes SGD on squared error diverge. Where gains are bounded, only a
# regression network that is too deep for SGD gets them.
MIN_MIRRORED_REGRESSION_DEPTH = 8
# The norm of the noise on each row of a near-identity weight, which breaks symmetry.
LINEAR_IDENTITY_NOISE = 0.2
# Where gains are bounded, a near-identity ReLU layer does not amplify small inputs beyond this.
MAX_IDENTITY_GAIN = 1.05
# In a mirrored layer, there is at most one discriminant pair for this many units.
UNITS_PER_DISCRIMINANT = 6
DISCRIMINANT_WHITENING = (0.1, 16)

# --- Convolutions ---

# Without normalization, convolutions preserve their input in networks at least this deep.
MIN_CONV_IDENTITY_DEPTH = 6
CONV_IDENTITY_NOISE = 0.3
# Before a normalization layer, a filter's norm sets only its effective learning rate.
NORMALIZED_FILTER_NORM = 0.7

# --- Recurrent layers ---

# The standard deviation of the input's contribution to the gates. For a plain RNN it is that of
# the sum over the sequence, which must not saturate the state.
RECURRENT_INPUT_STD = {"rnn": 0.75, "gru": 1.0, "lstm": 0.6}
# The gain of the orthogonal state weights.
RECURRENT_STATE_GAIN = {"gru": 1.5, "lstm": 1.0}
# The row norm of the skew-symmetric generator of a plain RNN's rotation.
RNN_ROTATION_NORM = 0.25

# --- Embeddings ---

# A tied embedding also computes the logits, which must stay small.
TIED_EMBEDDING_STD = 0.02
POSITION_TO_TOKEN_STD_RATIO = 0.7
# For text, this fraction of the noise's variance is replaced by co-occurrence features.
COOCCURRENCE_VARIANCE = 0.7
# A token's mean target is shrunk toward zero by this many pseudo-observations.
TARGET_MEAN_PSEUDO_COUNT = 3
# The standard deviation of the noise, relative to the target encoding.
EMBEDDING_NOISE_STD = 0.3
# Bounds the slope of the log-frequency axis, in units of 1 / √embedding_dim.
MAX_FREQUENCY_SLOPE = 2

# --- Attention ---

# Divided by head_dim^¼, this gives a token a logit of about 6 for itself.
QUERY_KEY_GAIN = 2.4

# --- The head ---

# A head of large norm turns the backbone's first updates into large errors. Few features are more
# correlated and need a larger norm, so the bound is at least `NARROW_HEAD_NORM / √in_features`.
MAX_HEAD_NORM = 2.0
NARROW_HEAD_NORM = 20
# Squared error is unbounded and each layer adds to the disturbance, so beyond `SHALLOW_DEPTH` the
# bound for regression decays as a power of the depth.
SHALLOW_REGRESSION_HEAD_NORM = 4.0
DEEP_REGRESSION_HEAD_NORM = 0.3
SHALLOW_DEPTH = 4
HEAD_NORM_DEPTH_EXPONENT = 2.5
# Conjugate-gradient steps of logistic regression. On a frozen backbone they replace training.
HEAD_STEPS = 8
FROZEN_BACKBONE_HEAD_STEPS = 30
