import numpy as np


def questions(count, seed=0):
    """Made-up questions of uneven length, with two to five choices."""
    rng = np.random.default_rng(seed)

    def words(most):
        return " ".join(
            "".join(rng.choice(list("abcdefg"), 3)) for _ in range(rng.integers(1, most))
        )

    return [
        {
            "question": f"What is {words(5)}?",
            "choices": [f"{words(3)}{i}" for i in range(2 + index % 4)],
            "answer": "AB"[index % 2],
        }
        for index in range(count)
    ]
