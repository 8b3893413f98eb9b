// Reads [{transformations, responses: [{refId, result}]}] and prints the frames that Grafana would draw, as rows.
const { JSDOM } = require("jsdom");
const { lastValueFrom } = require("rxjs");

const { window } = new JSDOM("", { url: "http://localhost/" });
for (const name of ["window", "document", "navigator", "localStorage"]) {
  Object.defineProperty(globalThis, name, { value: window[name], configurable: true });
}
const grafana = require("@grafana/data");

const transformers = new Map(Object.values(grafana.standardTransformers).map((transformer) => [transformer.id, transformer]));
grafana.standardTransformersRegistry.setInit(() =>
  [...transformers].map(([id, transformer]) => ({ id, name: transformer.name, transformation: async () => transformer })),
);

// Converts the responses to table queries into frames, as Grafana's Prometheus data source does.
function buildFrames(responses) {
  const nonEmpty = responses.filter(({ result }) => result.length);
  return nonEmpty.map(({ refId, result }) => {
    const labels = [...new Set(result.flatMap(({ metric }) => Object.keys(metric)))].sort();
    const buildField = (name, type, getValue) => ({ name, type, config: {}, values: result.map(getValue) });
    const fields = [
      buildField("Time", "time", ({ value }) => value[0] * 1000),
      ...labels.map((label) => buildField(label, "string", ({ metric }) => metric[label] ?? "")),
      buildField(nonEmpty.length > 1 ? `Value #${refId}` : "Value", "number", ({ value }) => Number(value[1])),
    ];
    return { refId, fields, length: result.length };
  });
}

async function transformTable({ transformations, responses }) {
  for (const { id } of transformations) {
    if (!transformers.has(id)) throw new Error(`Grafana would silently skip the transformation ${id}`);
  }
  const frames = await lastValueFrom(grafana.transformDataFrame(transformations, buildFrames(responses)));
  return frames.map((frame) =>
    Array.from({ length: frame.length }, (_, row) =>
      Object.fromEntries(frame.fields.map((f) => [grafana.getFieldDisplayName(f, frame), f.values[row] ?? null])),
    ),
  );
}

const tables = JSON.parse(require("fs").readFileSync(0, "utf8"));
Promise.all(tables.map(transformTable)).then((results) => process.stdout.write(JSON.stringify(results), () => process.exit()));
