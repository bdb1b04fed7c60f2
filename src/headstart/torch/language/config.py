"""The constants of the language-model initialization, tuned for the time to a target loss.

Norms in the residual stream are relative to the norm of a token's features.
"""

# --- Co-occurrence ---

# More tokens would improve the features little, and loading them is much of the call's time.
TOKENS_PER_VOCABULARY_ENTRY = 512
MIN_TOKENS = 2**18
# The weight of the neighbors at the offsets ±1, ±2, ...
OFFSET_WEIGHTS = (1.0, 0.5)
# Conditional frequencies are raised to this power, which stabilizes their variance.
FREQUENCY_EXPONENT = 0.5
# A neighbor is weighted by its own frequency to the negative of this power.
NEIGHBOR_EXPONENT = 0.15
# A token counts in the decomposition with its frequency to this power.
TOKEN_WEIGHT_EXPONENT = 0.1
SINGULAR_VALUE_EXPONENT = 0.5
# The norm of the noise in each token's features, which keeps similar tokens distinct.
FEATURE_NOISE = 0.22
# The features of a token that occurs this often are half noise, in variance.
FEATURE_PSEUDO_COUNT = 2

# --- The residual stream ---

# The norm of a token's features in the embedding. If the model multiplies the embedding by a
# constant, the norm is divided by that constant to the given power.
TOKEN_NORM = 3.0
EMBEDDING_SCALE_EXPONENT = 0.5
# Beside fixed sinusoids, tokens are at least this many times as long as positions.
MIN_TOKEN_TO_POSITION_RATIO = 2.0
# One coordinate is constant. It acts as a bias, and rotary embeddings turn it into positions.
CONSTANT_NORM = 0.5
# Another is nearly constant, and varies with the log frequency, which a tied head reads.
UNIGRAM_NORM = 0.25
UNIGRAM_SLOPE = 0.04
# Learned positions are sinusoids in at most this many coordinates, and an eighth of the stream.
MAX_POSITION_FEATURES = 14
MAX_POSITION_FRACTION = 0.125
POSITION_NORM = 0.6
MAX_POSITION_FREQUENCY = 1.8
# The code of the previous token takes this fraction of the stream, up to a maximum.
PREVIOUS_TOKEN_FRACTION = 0.25
MAX_PREVIOUS_TOKEN_FEATURES = 64
PREVIOUS_TOKEN_NORM = 0.85

# --- Attention ---

# The standard deviations of random queries and keys, in heads outside and inside the circuit.
QUERY_KEY_STD = 0.4
CIRCUIT_QUERY_KEY_STD = 0.1
VALUE_STD = 0.5
# The logit by which a head prefers its offset to the adjacent ones.
PREVIOUS_TOKEN_MARGIN = 4.0
LOCAL_MARGIN = 0.7
# Heads outside the circuit cycle through these offsets, and together write this norm.
LOCAL_OFFSETS = (1, 2, 3)
LOCAL_OUTPUT_NORM = 0.06
# Without a causal mask, the neighbors on both sides are the main evidence about a token.
BIDIRECTIONAL_OFFSETS = (1, -1, 2, -2)
BIDIRECTIONAL_MARGIN = 2.0
# The norm with which the first block predicts a token from an adjacent one.
NEIGHBOR_NORM = 0.5
# Rotary features slower than this, in radians per position, are attenuated in offset heads.
MIN_OFFSET_FREQUENCY = 0.05
# Induction heads match on the rotary features that turn by less than this over a sequence.
MAX_MATCH_ANGLE = 1.5
MIN_MATCH_FEATURES = 4
# The logit of a position that follows the current token.
MATCH_LOGIT = 9.0
# The weight of the token before that, which makes a match of two tokens score higher.
SECOND_TOKEN_WEIGHT = 0.3
COPY_NORM = 0.75

# --- MLPs ---

PRE_ACTIVATION_STD = 0.6
MULTIPLIER_STD = 0.5
# Each unit's direction has this component along one input, so that it detects similar contexts.
ANCHOR_FRACTION = 0.5
# The activation threshold, in standard deviations above the mean.
THRESHOLD_SHIFT = 0.3
MLP_OUTPUT_NORM = 0.1

# --- The head ---

# The logit of a token whose features are parallel to the final hidden state.
LOGIT_SCALE = 14.0
# Two neighbors agree with a masked token far less than a copied token does with itself.
MASKED_LOGIT_SCALE = 6.0
GAINLESS_LOGIT_SCALE = 2.5
UNTIED_HEAD_NORM = 1.1
# The fraction of the log frequencies that is added to the logits.
UNIGRAM_WEIGHT = 0.6

# --- Verification ---

# Shorter sequences have no room for a repetition.
MIN_CIRCUIT_LENGTH = 16
# The circuit works if it lowers the loss on the repetition of a random sequence by this much.
MIN_REPETITION_GAIN = 0.5
# Until the loss is this much below the initial one, the logits are scaled by the next factor.
MIN_LOSS_GAIN = 0.2
FALLBACK_LOGIT_FACTORS = (0.5, 0.25)
