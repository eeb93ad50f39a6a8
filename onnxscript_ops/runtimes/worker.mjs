// The far side of a runtime: onnxruntime-web under Node. worker.py describes the protocol.
// The first argument is the folder in which `npm install onnxruntime-web` was run.
import fs from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";

console.log = console.info = console.debug = console.error; // standard output carries replies

const TYPES = {
  1: ["float32", Float32Array],
  2: ["uint8", Uint8Array],
  3: ["int8", Int8Array],
  4: ["uint16", Uint16Array],
  5: ["int16", Int16Array],
  6: ["int32", Int32Array],
  7: ["int64", BigInt64Array],
  9: ["bool", Uint8Array],
  10: ["float16", globalThis.Float16Array ?? Uint16Array],
  11: ["float64", Float64Array],
  12: ["uint32", Uint32Array],
  13: ["uint64", BigUint64Array],
};

function read(size) {
  const data = new Uint8Array(size);
  for (let done = 0; done < size; ) {
    const count = fs.readSync(0, data, done, size - done);
    if (count === 0) process.exit(0);
    done += count;
  }
  return data;
}

function write(data) {
  for (let done = 0; done < data.length; ) done += fs.writeSync(1, data, done);
}

function reply(header, blobs) {
  const text = Buffer.from(JSON.stringify({ ...header, sizes: blobs.map((b) => b.length) }));
  [new Uint8Array(Uint32Array.of(text.length).buffer), text, ...blobs].forEach(write);
}

let ort;
const sessions = new Map();

const handlers = {
  async start() {
    const folder = path.resolve(process.argv[2]);
    try {
      ort = createRequire(path.join(folder, "index.js"))("onnxruntime-web");
    } catch (error) {
      if (error.code !== "MODULE_NOT_FOUND") throw error;
      throw new Error(`run 'npm install onnxruntime-web' in ${folder}`);
    }
    ort.env.wasm.numThreads = 1;
    ort.env.logLevel = "fatal";
    return [{ version: ort.env.versions.web, provider: "WASM" }, []];
  },

  async load(request, [model]) {
    const session = await ort.InferenceSession.create(model, {
      executionProviders: ["wasm"],
      graphOptimizationLevel: request.optimize ? "all" : "disabled",
      logSeverityLevel: 4,
    });
    sessions.set(request.session, session);
    return [{}, []];
  },

  async run(request, blobs) {
    const session = sessions.get(request.session);
    const feeds = request.tensors.map(({ name, type, shape }, index) => {
      if (!TYPES[type]) throw new Error(`input ${name} has a type that JavaScript cannot hold`);
      const [typeName, View] = TYPES[type];
      return [name, new ort.Tensor(typeName, new View(blobs[index].buffer), shape)];
    });
    const results = await session.run(Object.fromEntries(feeds), { logSeverityLevel: 4 });
    const outputs = session.outputNames.map((name) => results[name]);
    const code = (name) => Number(Object.keys(TYPES).find((key) => TYPES[key][0] === name));
    return [
      { tensors: outputs.map(({ type, dims }) => ({ type: code(type), shape: dims })) },
      outputs.map(({ data }) => new Uint8Array(data.buffer, data.byteOffset, data.byteLength)),
    ];
  },

  async drop() {
    return [{}, []];
  },
};

for (;;) {
  const request = JSON.parse(Buffer.from(read(new Uint32Array(read(4).buffer)[0])));
  const blobs = request.sizes.map(read);
  try {
    for (const key of request.drop ?? []) {
      await sessions.get(key)?.release();
      sessions.delete(key);
    }
    reply(...(await handlers[request.do](request, blobs)));
  } catch (error) {
    // A trap leaves the WASM heap in any state: that is a crash, and the next request starts anew.
    if (error instanceof WebAssembly.RuntimeError) {
      console.error(error.message);
      process.exit(70);
    }
    reply({ error: String(error?.message ?? error).replace(/\s+/g, " ") }, []);
  }
}
