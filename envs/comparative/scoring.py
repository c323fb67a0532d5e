"""Compute the three parts of the comparative reward: correctness, structure and reasoning."""

from collections.abc import Iterable

from envs.comparative.case import LETTERS, ComparativeCase
from envs.comparative.replies import Parsed, words
from envs.comparative.settings import Rewards, Terms

IMAGE_NAMES = tuple(f"image {letter}" for letter in LETTERS)


def reward_parts(reply: Parsed, case: ComparativeCase, rewards: Rewards, terms: Terms) -> dict[str, float]:
    right = reply.choice == case.ground_truth
    correctness = rewards.right if right else rewards.unreadable if reply.choice is None else rewards.wrong
    structure = rewards.thinking_tags * (reply.thinking is not None) + rewards.answer_tags * (reply.answer is not None)
    reasoning = 0.0

    thought = words(reply.thinking or "")
    rewarded_terms = (*terms.comparing, *terms.features, *terms.explaining, *case.classes)
    keywords = {word for term in rewarded_terms for word in words(term)}
    stuffed = sum(word in keywords for word in thought) > rewards.max_keyword_share * len(thought)
    if not stuffed and (right or not rewards.words_need_a_right_answer):
        text = f" {' '.join(thought)} "

        def used(phrases: Iterable[str]) -> int:
            return sum(f" {' '.join(said)} " in text for said in {tuple(words(each)) for each in phrases} if said)

        structure += rewards.comparing * bool(used(terms.comparing)) + rewards.naming_an_image * bool(used(IMAGE_NAMES))
        reasoning = min(rewards.feature * used(terms.features), rewards.features_at_most)
        reasoning += rewards.weighing * (used(case.classes) > 1) + rewards.explaining * bool(used(terms.explaining))
    return {"correctness": correctness, "structure": structure, "reasoning": reasoning}
