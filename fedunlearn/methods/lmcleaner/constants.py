"""The figures that LMCleaner's correction of rounds is set by, each with its reason."""

# How much clients work.

MAX_EFFORT = 1 / 5
"""The default's limit, as a share of retraining's work. It pays for a probe in every round among eight clients."""
MAX_EFFORT_FOR_TEXT = 1 / 3
"""The limit for a language model. It memorises rows, so clients respond less alike, and a round needs two probes."""
MAX_CLIENTS_A_ROUND = 4
"""The default's limit in a large cohort. A probe's noise does not grow with the cohort, so more would buy little."""
FEW_CLIENTS = 7
"""In a smaller cohort than this, `MAX_EFFORT` would leave rounds unprobed, so the default spends what that takes."""
NEARLY_RETRAINING = 0.4
"""A default that would cost this share of retraining retrains: probes run in turn, retraining's clients at once."""
LAST_ROUNDS, LAST_ROUNDS_SHARE = 2, 0.35
"""Real rounds at the end damp the probes' noise. More than these, or than this share of the work, starve the probes."""
CALM, CALM_EFFORT = 0.85, 1 / 10
"""While probes agree this well, the latest ones predict a skipped round, and this share of the work is enough."""
SLOWED = 0.6
"""Training whose second half moves further than this share of its first keeps every error, so it is never calm."""
QUORUM = 2 / 3
"""The share of the retained rows whose clients must answer. Fewer would stand for the others too poorly."""

# How probes become a shift.

MEMORY = 0.7
"""The weight of the past in the running means of what probes show: about three probes, as the drift keeps changing."""
OVERSHOOT = 2.0
"""How far the share of a probe that is passed on follows its cosine with the last. They cancel when it is too large."""
MIN_SHARE = 0.3
"""However noisy a probe is, passing less of it on would leave the drift unchecked."""
HISTORY, RIDGE = 4, 0.1
"""The latest probes, which predict a skipped round, and how far their fit is shrunk: their drifts are alike."""

# The check and the estimate.

LOSS_RATIO, LOSS_FLOOR = 1.25, 0.1
"""The clients' loss may rise by this factor, with the floor added to both. A true retrain can raise it by a tenth."""
JUDGES, JUDGED_ROWS = 6, 256
"""Clients that score the estimate, and the rows of each. Forward passes on these cost less than one probe."""
CALIBRATED_ROUNDS = 6
"""The most real rounds that the estimate was tested with. A late escalation can leave work for that many."""
ERROR_KEPT = 0.021
"""The share of a probe's error that lasts to the end. Fitted on seeds 0 to 7 of the small cases in `benchmarks`."""

# Curvature from the log alone.

STIFFNESS = 12.0
"""The stiffness along the stiffest direction. Less lets the correction do damage, and more puts forgotten data back."""
SEGMENT = 10
"""Rounds that share one fit. Curvature changes as training goes on, and each fit reads many updates."""
MAX_PAIRS, MIN_PAIRS = 32, 8
"""Pairs of updates for one fit. Fewer than the second do not span the directions that matter."""
MAX_GUESSED = 0.2
"""The log vouches for a correction if curvature supplied no more than this share of all of training's move."""
BLOWN_UP = 3.0
"""Leaving data out never makes the weights this many times longer."""
