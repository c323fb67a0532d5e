"""The three parts of the reward."""

from collections.abc import Iterable

from envs.comparative.case import LETTERS, ComparativeCase
from envs.comparative.replies import Parsed, words
from envs.comparative.settings import Rewards, Terms

IMAGE_NAMES = tuple(f"image {letter}" for letter in LETTERS)


def reward_parts(reply: Parsed, case: ComparativeCase, pay: Rewards, terms: Terms) -> dict[str, float]:
    right = reply.choice == case.ground_truth
    correctness = pay.right if right else pay.unreadable if reply.choice is None else pay.wrong
    structure = pay.thinking_tags * (reply.thinking is not None) + pay.answer_tags * (reply.answer is not None)
    reasoning = 0.0

    thought = words(reply.thinking or "")
    keywords = {
        word for term in (*terms.comparing, *terms.features, *terms.explaining, *case.classes) for word in words(term)
    }
    stuffed = sum(word in keywords for word in thought) > pay.max_keyword_share * len(thought)
    if not stuffed and (right or not pay.words_need_a_right_answer):
        text = f" {' '.join(thought)} "

        def used(phrases: Iterable[str]) -> int:
            return sum(f" {' '.join(said)} " in text for said in {tuple(words(each)) for each in phrases} if said)

        structure += pay.comparing * bool(used(terms.comparing)) + pay.naming_an_image * bool(used(IMAGE_NAMES))
        reasoning = min(pay.feature * used(terms.features), pay.features_at_most)
        reasoning += pay.weighing * (used(case.classes) > 1) + pay.explaining * bool(used(terms.explaining))
    return {"correctness": correctness, "structure": structure, "reasoning": reasoning}
