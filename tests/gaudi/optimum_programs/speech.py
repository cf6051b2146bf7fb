"""One step of optimum-habana's wav2vec2, which takes its loss from `CTCLoss`."""

import cases
from common import adapt_transformers, counted_launches, report

adapt_transformers()
with counted_launches() as launches:
    report({"step": cases.speech_step("hpu"), "launches": launches})
