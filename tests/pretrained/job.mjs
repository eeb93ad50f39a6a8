// Runs one job of consumers.py in Transformers.js, under Node or in a browser.
export async function run(library, job) {
  Object.assign(library.env, {
    allowRemoteModels: false,
    allowLocalModels: true,
    localModelPath: job.place,
  });
  const options = { dtype: job.dtype ?? "fp32", session_options: { intraOpNumThreads: 1 } };
  if (job.pipeline) {
    const pipeline = await library.pipeline(job.pipeline, job.name, options);
    const picture = job.picture && new library.RawImage(Uint8Array.from(job.picture), 32, 32, 3);
    return pipeline(picture ?? Float32Array.from(job.sound));
  }
  const model = await library[job.auto].from_pretrained(job.name, options);
  const tokenizer = job.texts && (await library.AutoTokenizer.from_pretrained(job.name));
  const inputs = tokenizer ? tokenizer(job.texts, { padding: true }) : {};
  for (const [name, { type, data, dims }] of Object.entries(job.tensors)) {
    inputs[name] = new library.Tensor(type, type === "int64" ? data.map(BigInt) : data, dims);
  }
  const outputs = job.generate
    ? { tokens: await model.generate({ ...inputs, ...job.generate }) }
    : await model(inputs);
  const tensors = Object.entries(outputs).filter(([, x]) => x instanceof library.Tensor);
  return Object.fromEntries(
    tensors.map(([name, x]) => [name, { data: Array.from(x.data, Number), dims: x.dims }]),
  );
}
