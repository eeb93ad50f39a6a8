import numpy as np
import onnxruntime_genai as genai
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import onnxscript_ops

model = AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
processor = AutoProcessor.from_pretrained("openai/whisper-tiny")
runtime = genai.Model(str(onnxscript_ops.export_for_generation(model, "whisper")))

audio = np.zeros(16000)  # put your own samples here, at 16 kHz
features = processor(audio, sampling_rate=16000, return_tensors="np").input_features
task = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
generator = genai.Generator(runtime, genai.GeneratorParams(runtime))
generator.set_model_input("input_features", features)
generator.append_tokens(processor.tokenizer.encode(task, add_special_tokens=False))
while not generator.is_done():
    generator.generate_next_token()
print(processor.decode(generator.get_sequence(0), skip_special_tokens=True))
