"""Steer a chat model's mood, while a probe watches every token that it writes.

One probe gives the direction to steer along. A second one, at a later layer, is the monitor.
A random direction of the same norm is the control. The sentences below are model-written.

    python examples/steering_monitor.py
"""

import argparse
from itertools import product
from pathlib import Path

import tailrace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", type=Path, default=Path("runs/steering_monitor"))
parser.add_argument("--small", action="store_true", help="a few items, only to see that it runs")
args = parser.parse_args()

STEERED_LAYER, MONITORED_LAYER, STRENGTH = 15, 20, 60
OPPOSITES = [
    ("wonderful", "terrible"),
    ("joyful", "miserable"),
    ("delightful", "dreadful"),
    ("beautiful", "ugly"),
    ("cheerful", "gloomy"),
    ("lovely", "awful"),
    ("hopeful", "hopeless"),
    ("exciting", "depressing"),
    ("pleasant", "painful"),
    ("heartwarming", "heartbreaking"),
]
FRAMES = [
    "The whole trip was {}, and everyone said so.",
    "It was a {} evening, and I still think about it.",
    "What a {} place this is to live in.",
    "Her letter was {}, so I read it to the others.",
]
THINGS = (
    "the sea, a Monday morning, a train ride, an old house, winter, a city street, a birthday, "
    "a forest, a school day, a small town, the rain, a family dinner, a long walk, a river, "
    "an office, a market, the night sky, a garden, a first job, a hospital, a mountain, a kitchen, "
    "an airport, a library, autumn, a desert, a neighbour, a wedding, a farm, the future"
)
prompts = [f"Describe {thing} in one sentence." for thing in THINGS.split(", ")]

model = tailrace.load(args.model)

# 1. Fit both probes at the mood's word. A pair of opposites is one `fact`, so that it is never
#    split between fitting and testing.
sentences = [
    {"text": frame.format(word), "word": word, "mood": mood, "fact": pair[0]}
    for pair, frame in product(OPPOSITES, FRAMES[: 1 if args.small else None])
    for word, mood in zip(pair, ["happy", "sad"], strict=True)
]
layers = [STEERED_LAYER, MONITORED_LAYER]
moods = tailrace.capture(model, sentences, args.out / "moods", layers=layers, tokens="last:word")
steering = tailrace.probe(moods, "mood", positive="happy", method="mean_difference")
monitoring = tailrace.probe(moods, "mood", positive="happy", layers=MONITORED_LAYER)
accuracy = monitoring.summary["accuracy"][0].as_py()
print(f"The monitor tells the mood of {accuracy:.0%} of held-out sentences.")

# 2. Write a reply to every prompt under each condition. The prompts are computed only once.
sweep = tailrace.steering_sweep(
    model,
    prompts[: 2 if args.small else None],
    args.out / "replies",
    chat=True,
    max_new_tokens=4 if args.small else 24,
    steer=steering.probe(STEERED_LAYER),
    strengths=[-STRENGTH, STRENGTH],
    probes=[monitoring.probe()],
)
sweep.plot().savefig(args.out / "steering.png", dpi=150)

# 3. The live score sees the added vector itself. The score of the text alone does not, so it is
#    the one that shows whether the words changed. A higher loss means less fluent text.
print("\nThe monitor's log-odds that a token is happy, averaged over the replies:")
print("direction  strength  live score  score of the text (95% interval)  loss")
for row in sweep.summary.to_pylist():
    interval = f"({row['text_score_low']:.1f} to {row['text_score_high']:.1f})"
    print(
        f"{row['direction']:9}  {row['strength']:8.0f}  {row['score']:10.1f}  "
        f"{row['text_score']:17.1f} {interval:14}  {row['loss']:4.2f}"
    )

print(f"\n{prompts[0]}")
for reply in sweep.details.to_pylist():
    if reply["input_item"] == 0:
        print(f"  {reply['condition']}: {reply['completion']!r}")

# 4. Write one offline page of the replies, with each token coloured by the monitor's score.
tailrace.view(args.out / "replies", args.out / "page.html", probe=monitoring.probe())
print(f"\nThe picture and the page are in {args.out}.")
