"""Language models. They are translation models whose source is empty, and share that task's code."""

import dataclasses

from sockeye_like.tasks import text as translation
from sockeye_like.tasks.options import LmPrepareSettings, LmSettings
from sockeye_like.tasks.spec import Preparation

TASK = dataclasses.replace(
    translation.TASK, settings=LmSettings, preparation=Preparation(LmPrepareSettings, translation.prepare_text)
)
