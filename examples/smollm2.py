"""Export a chat model, and let it answer in onnxruntime-genai."""

import onnxruntime_genai as genai
import transformers

import onnxscript_ops

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
runtime = genai.Model(str(onnxscript_ops.export_for_generation(model, "smollm2")))

chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
generator = genai.Generator(runtime, genai.GeneratorParams(runtime))
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)[len(prompt) :], skip_special_tokens=True))
