"""Generation with a static cache, whose decoding step torch.compile captures in a graph."""

import small_llama
import torch
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager
from transformers import CompileConfig, StaticCache

# Timing would otherwise choose between kernels that round differently.
torch._inductor.config.deterministic = True
torch._inductor.config.compile_threads = 1
model = small_llama.model().cuda().eval()
cache, turns = StaticCache(model.config, max_cache_len=96), []
for seed in range(3):
    prompts = torch.stack([text[: 16 + 8 * seed] for text in small_llama.texts(4, seed)]).cuda()
    cache.reset()
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        past_key_values=cache,
        compile_config=CompileConfig(mode="reduce-overhead"),
        min_new_tokens=48,
        max_new_tokens=48,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=0,
    )
    turns.append([output.sequences.tolist(), small_llama.digest(output.logits)])
    torch.cuda.empty_cache()

graphs = sum(1 for _ in get_manager(0, create_if_none_exists=False).get_roots())
assert graphs > 0
assert counters["inductor"]["cudagraph_skips"] == 0
small_llama.report(turns=turns, graphs=graphs)
