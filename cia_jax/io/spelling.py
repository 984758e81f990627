"""Notice names that were probably meant to be other names."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from ..model.names import name_key

# What people call a role, where the spelling gives no hint.
_SYNONYMS = {
    "action": "a act choice command control decision direction input mode move option",
    "weight": "count counts n nobs num number freq frequency times trips w wt",
    "step": "order seq sequence",
    "terminated": "done isdone terminal isterminal end ends ended",
    "probability": "p pr chance",
    "reward": "r payoff",
}
_WORD = re.compile(r"[^\W\d_]{4,}")
# Spelling costs a string for each letter, so beyond this many labels only case is compared.
_MOST_SPELT = 100_000
# Labels that are a letter apart more often than this are codes, such as a board game's positions.
_MOST_SLIPS = 20


def resembles(title: str, role: str) -> bool:
    """Whether a column's title seems meant for this role, as `Rewards` is and `forward` is not."""
    key = name_key(title)
    # A slip seldom changes the first letter or the length by much, and another word usually does.
    similar = key[:1] == role[0] and abs(len(key) - len(role)) <= max(1, len(role) // 5)
    return (
        (similar and difflib.SequenceMatcher(None, key, role).ratio() >= 0.75)
        or key in _SYNONYMS.get(role, "").split()
        or role in re.split(r"[\W_]+", title.casefold())
        or key.startswith(role)
        or (len(key) >= 4 and role.startswith(key))
    )


def misspelt(labels: np.ndarray, doubtful: np.ndarray, uses: np.ndarray) -> dict[int, int]:
    """For each `doubtful` label that looks like a slip for another, the index of that other.

    A slip changes the case, the accents, the spacing, or one letter of a word. It never changes a
    number. Of two doubtful labels, the one with more `uses` is taken to be right.
    """
    if not doubtful.any():
        return {}
    texts = [str(label).replace("\0", " ") for label in labels]
    # Only labels with the same numbers can match, which in most large tables leaves few.
    numbers = re.sub(r"[^\d\0]+", " ", "\0".join(texts)).split("\0")
    group = pd.factorize(np.array(numbers, dtype=object))[0]
    near = np.flatnonzero(((np.bincount(group) > 1) & (np.bincount(group, doubtful) > 0))[group])
    likeliest_first = near[np.lexsort((-uses[near], doubtful[near]))].tolist()

    def sharing(forms: Callable[[str], Iterable[str]]) -> list[list[int]]:
        owners = defaultdict(list)
        for index in likeliest_first:
            for form in forms(texts[index]):
                owners[form].append(index)
        return [alike for alike in owners.values() if len(alike) > 1]

    def slips(groups: Iterable[list[int]]) -> dict[int, int]:
        return {index: meant for meant, *others in groups for index in others if doubtful[index]}

    by_case = slips(sharing(lambda text: [text.casefold()]))
    if len(near) > _MOST_SPELT:
        return by_case
    groups = sharing(_spellings)
    # Where two sound labels are a letter apart, a third is one more of their kind.
    series = {index for alike in groups if not doubtful[alike[1]] for index in alike}
    by_spelling = slips(alike for alike in groups if alike[0] not in series)
    return by_case if len(by_spelling) > _MOST_SLIPS else by_spelling | by_case


def _spellings(label: str) -> set[str]:
    """Forms of a label, one of which it shares with any label that is a slip away."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label)  # The B of `exitB` is a word of its own.
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text)).casefold()
    forms = {text, re.sub(r"(?<=[^\W\d_])([ _](?=[^\W_])|-(?=[^\W\d_]))", "", text)}
    for word in _WORD.finditer(text):
        # Short words that differ in their first letter, as `cold` and `sold` do, are both meant.
        letters = range(word.start() + (len(word[0]) < 6), word.end())
        forms.update(text[:i] + text[i + 1 :] for i in letters)
    return forms
