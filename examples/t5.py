import onnxruntime as ort
import onnxruntime_genai as genai
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import onnxscript_ops

model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
runtime = genai.Model(str(onnxscript_ops.export_for_generation(model, "t5")))
encoder = ort.InferenceSession("t5/encoder.onnx")
source = dict(tokenizer("translate English to German: The house is old.", return_tensors="np"))
generator = genai.Generator(runtime, genai.GeneratorParams(runtime))
generator.set_model_input("encoder_attention_mask", source["attention_mask"])
for output, array in zip(encoder.get_outputs()[1:], cross := encoder.run(None, source)[1:]):
    generator.set_model_input(output.name, array)
generator.append_tokens([model.generation_config.decoder_start_token_id])
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0), skip_special_tokens=True))
