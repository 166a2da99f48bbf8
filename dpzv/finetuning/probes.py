"""Made-up public rows. They show a model's scales without touching any private record."""

from dpzv.finetuning.corpus import Row

_TEXTS = (
    "",
    "nothing much",
    "a real pleasure",
    "slow , dull and far too long",
    "Thank you, that helped a lot.",
    "It broke after two days.",
    "the meeting was moved to next week",
    "Where does the river reach the sea?",
    "How can I learn to draw?",
    "Prices rose by three percent last year.",
    "not bad , but not what we had hoped for",
    "The museum opened in 1920 and has since been rebuilt twice.",
    "We waited for an hour, and nobody came to tell us why.",
    "warm , funny and full of small surprises",
    "The patient reported mild pain and was sent home.",
    "It does the job, although the second half could have been shorter.",
)


def probe_rows(columns: int, classes: int) -> list[Row]:
    """The labels take turns, so about half of them are wrong."""
    return [
        Row(
            tuple(_TEXTS[(number + 5 * column) % len(_TEXTS)] for column in range(columns)),
            number % classes if classes else None,
        )
        for number in range(len(_TEXTS))
    ]
