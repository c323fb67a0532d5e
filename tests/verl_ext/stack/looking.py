"""The comparative task, with a reward that differs between a random model's replies."""

import zlib

from envs.comparative.env import Comparative


class Looking(Comparative):
    async def play(self, case, episode):
        if case.id == "blind":
            await episode.chat("reader").ask("There is no image.")
            episode.log(target=None, ground_truth="benign", prediction=None)
        else:
            await super().play(case, episode)
        [chat] = episode.chats
        chat.reward(checksum=zlib.crc32(chat.messages[-1].content.encode(errors="replace")) / 2**32)
