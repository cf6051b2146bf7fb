"""Fine-tunes a Hugging Face model on a text file, with fused attention, norm, RoPE, clipping and AdamW.

python examples/fine_tune.py book.txt --steps 100 --output tuned
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hpex_hidet.integrations.transformers import patch
from hpex_hidet.normalization import FusedClipNorm
from hpex_hidet.optimizers import FusedAdamW


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {number}")
    return number


def text_of(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} as UTF-8 text: {error}") from None


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("text", metavar="FILE", type=text_of, help="UTF-8 text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--steps", type=positive, default=50, help="default: %(default)s")
    parser.add_argument("--batch", type=positive, default=1, help="excerpts in a step (default: %(default)s)")
    parser.add_argument("--tokens", type=positive, default=512, help="most in an excerpt (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=1e-4, help="at the start; it falls to 0 (default: %(default)s)")
    parser.add_argument("--output", type=Path, help="a folder for the tuned model")
    return parser


def main() -> None:
    arguments = parser().parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer.encode(arguments.text, verbose=False))
    if (length := min(arguments.tokens, len(tokens))) < 2:
        parser().error(f"an excerpt needs 2 tokens; FILE has {len(tokens)}, and --tokens is {arguments.tokens}")
    if arguments.output:
        arguments.output.mkdir(parents=True, exist_ok=True)  # fails now, if it must, and not after training

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = patch(AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)).to(device).train()
    optimizer = FusedAdamW(model.parameters(), lr=arguments.lr, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=arguments.steps)
    clipper = FusedClipNorm(model.parameters(), max_norm=1.0)

    excerpts = tokens.unfold(0, length, 1)
    for step in range(1, arguments.steps + 1):
        batch = excerpts[torch.randint(len(excerpts), (arguments.batch,))].to(device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        norm = clipper.clip_norm(model.parameters())
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"step {step}: loss {loss.item():.4f}, gradient norm {norm.item():.3f}", flush=True)

    if arguments.output:
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
