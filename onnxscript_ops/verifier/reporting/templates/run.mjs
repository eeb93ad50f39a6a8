// Runs model.onnx on the inputs in case.json, and compares with the outputs there.
// Needs `npm install onnxruntime-web` in the current folder. The exit status is 0 if they agree.
// `--unoptimized` switches the graph optimizer off.
import fs from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";

const ort = createRequire(path.resolve("index.js"))("onnxruntime-web");
const file = (name) => fs.readFileSync(new URL(name, import.meta.url));
const { inputs, outputs, platform } = JSON.parse(file("case.json"));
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

function tensor({ type, shape, data }) {
  const [name, View] = TYPES[type];
  return new ort.Tensor(name, new View(Uint8Array.from(Buffer.from(data, "base64")).buffer), shape);
}

function halfFromBits(bits) {
  const [exponent, fraction] = [(bits >> 10) & 31, (bits & 1023) / 1024];
  const finite = exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14;
  return (bits >> 15 ? -1 : 1) * (exponent < 31 ? finite : fraction ? NaN : Infinity);
}

const numbers = ({ type, data }) =>
  type === "float16" && data instanceof Uint16Array ? Array.from(data, halfFromBits) : [...data];

function complaint(actual, expected, { rtol, atol }) {
  const [has, wants] = [actual, expected].map(({ type, dims }) => `${type}[${dims}]`);
  if (has !== wants) return `${has}, expected ${wants}`;
  const [got, want] = [actual, expected].map(numbers);
  const close = (a, b) =>
    Object.is(a, b) || (Number.isFinite(b) && Math.abs(a - b) <= atol + rtol * Math.abs(b));
  const wrong = [...want.keys()].filter((i) => !close(got[i], want[i]));
  if (!wrong.length) return "";
  const first = `first ${got[wrong[0]]}, expected ${want[wrong[0]]}`;
  return `${wrong.length} of ${want.length} elements differ: ${first}`;
}

console.log(`onnxruntime-web ${ort.env.versions.web} here; reported on ${platform.version}`);
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(file("model.onnx"), {
  graphOptimizationLevel: process.argv.includes("--unoptimized") ? "disabled" : "all",
});
const results = await session.run(
  Object.fromEntries(Object.entries(inputs).map(([name, input]) => [name, tensor(input)])),
);
for (const [name, output] of Object.entries(outputs)) {
  const text = complaint(results[name], tensor(output), output);
  console.log(`${name}: ${text || "agrees"}`);
  if (text) process.exitCode = 1;
}
