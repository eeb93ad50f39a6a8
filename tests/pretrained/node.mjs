// Reads a job from standard input, and prints its answer.
import { json } from "node:stream/consumers";
import * as library from "@huggingface/transformers";
import { run } from "./job.mjs";

console.log(JSON.stringify(await run(library, await json(process.stdin))));
