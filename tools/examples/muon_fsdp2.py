"""Fine-tunes DistilGPT2 with Muon and AdamW under FSDP2. Run it again to resume, on any number of ranks:

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 muon_fsdp2.py checkpoint --until 4
    torchrun --nproc-per-node 3 --master-addr 127.0.0.1 muon_fsdp2.py checkpoint --until 8

The ranks share each batch, so the losses do not depend on their number. Needs: pip install transformers
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import scriptoptim as so

NAME, BATCH_SIZE, LENGTH = "distilbert/distilgpt2", 6, 32
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def model_and_batches(tiny: bool) -> tuple[torch.nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    text = topics["specialnames"]
    if tiny:
        config = GPT2Config(vocab_size=256, n_embd=16, n_layer=2, n_head=2, **NO_DROPOUT)
        model, tokens = AutoModelForCausalLM.from_config(config), list(text.encode())
    else:
        model = AutoModelForCausalLM.from_pretrained(NAME, **NO_DROPOUT)
        tokens = AutoTokenizer.from_pretrained(NAME)(text).input_ids
    count = len(tokens) // (BATCH_SIZE * LENGTH)
    return model, torch.tensor(tokens[: count * BATCH_SIZE * LENGTH]).view(count, BATCH_SIZE, LENGTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--until", type=int, required=True, help="the step after which it stops")
    parser.add_argument("--tiny", action="store_true", help="a small random model, with no download")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    model, batches = model_and_batches(args.tiny)
    for module in (*model.transformer.h, model):
        fully_shard(module)

    matrices = {param: None for param in model.transformer.h.parameters() if param.dim() == 2}
    others = [param for param in model.parameters() if param not in matrices]
    parts = [so.Muon(matrices, lr=2e-4, adjust_lr_fn="match_rms_adamw"), so.AdamW(others, lr=2e-4)]
    opt = so.combine(parts, max_grad_norm=1.0, schedule=so.schedules.LinearLR(0.2, total_iters=6))

    def state(step: int) -> dict:
        return dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True), step=step)

    first = 0
    if (args.checkpoint / ".metadata").exists():
        dcp.load(saved := state(0), checkpoint_id=args.checkpoint)
        set_state_dict(model, opt, model_state_dict=saved["model"], optim_state_dict=saved["opt"])
        first = saved["step"]
    for step in range(first, args.until):
        rows = batches[step % len(batches)].chunk(dist.get_world_size())[dist.get_rank()]
        opt.zero_grad()
        (loss := model(rows, labels=rows).loss).backward()
        opt.step()
        dist.all_reduce(loss := loss.detach() / dist.get_world_size())
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {loss:.5f}")
    dcp.save(state(args.until), checkpoint_id=args.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
