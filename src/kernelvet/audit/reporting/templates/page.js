// The table of kernels. Every text from a row goes in as a text node, never as markup.
const STEP = 100;
const SEVERITIES = ["broken", "fragile", "note"];
const form = document.getElementById("filters");
const body = document.querySelector("#table tbody");
const more = document.getElementById("more");
const shown = document.getElementById("shown");

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child != null));
  return made;
}

async function unpack(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function facts(pairs) {
  const given = pairs.filter(([, value]) => value);
  return element("dl", "", ...given.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]));
}

function replay(command) {
  const text = element("pre", "", command);
  const button = element("button", "", "Copy");
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(text);
      button.textContent = "Selected";
    }
  });
  return element("div", "replay", text, button);
}

function finding(one) {
  const failure = one.severity !== "note";
  const label = element("b", one.severity, `${one.severity} [${one.gate}]`);
  return element(
    "div",
    `finding ${one.severity}`,
    element("p", "", label, " ", one.message, failure && one.tolerance_free ? " (tolerance-free)" : null),
    facts(["input", "where", "got", "expected", "cause"].map((name) => [name, one[name]])),
    one.replay ? replay(one.replay) : null,
  );
}

function detail(kernel) {
  const judgements = Object.entries(kernel.judgements).map(([name, said]) => [name, said.filter(Boolean).join(": ")]);
  const about = ["reason", "problem", "operation", "language"].map((name) => [name, kernel[name]]);
  const gravestFirst = SEVERITIES.flatMap((severity) => kernel.findings.filter((one) => one.severity === severity));
  const sources = ["candidate", "reference"]
    .filter((role) => texts.has(kernel[role]))
    .map((role) => element("details", "", element("summary", "", `The ${role}`), element("pre", role, texts.get(kernel[role]))));
  const cell = element(
    "td",
    "",
    facts([...about, ...judgements, ["skipped", kernel.skipped.join(", ")]]),
    ...gravestFirst.map(finding),
    texts.has(kernel.candidate) ? null : element("p", "dim", "The page does not hold this kernel's text."),
    ...sources,
  );
  cell.colSpan = columns();
  return element("tr", "detail", cell);
}

// A narrow screen hides one.
function columns() {
  return [...document.querySelectorAll("#table thead th")].filter((head) => head.offsetParent).length;
}

function line(kernel) {
  const button = element("button", "", kernel.id);
  const row = element(
    "tr",
    "kernel",
    element("td", "", button),
    element("td", kernel.verdict, kernel.verdict, kernel.rejected ? element("small", "", "rejected by its source") : null),
    element("td", "", kernel.operation),
    element("td", "", kernel.gates.join(", ")),
  );
  button.ariaExpanded = "false";
  row.addEventListener("click", () => {
    const open = button.ariaExpanded === "true";
    if (open) row.nextElementSibling.remove();
    else row.after(detail(kernel));
    button.ariaExpanded = String(!open);
  });
  return row;
}

function matching() {
  const { text, verdict, gate, operation, free } = form.elements;
  const words = text.value.toLowerCase().split(/\s+/);
  const wanted = (one) => (!gate.value || one.gate === gate.value) && (!free.checked || one.tolerance_free);
  return kernels.filter(
    (kernel) =>
      (!verdict.value || kernel.verdict === verdict.value) &&
      (!operation.value || kernel.operation === operation.value) &&
      (!(gate.value || free.checked) || kernel.failures.some(wanted)) &&
      words.every((word) => kernel.words.includes(word)),
  );
}

function extend() {
  const found = matching();
  const start = body.querySelectorAll(".kernel").length;
  const end = Math.min(start + STEP, found.length);
  body.append(...found.slice(start, end).map(line));
  more.hidden = end === found.length;
  const [listed, matched, all] = [end, found.length, kernels.length].map((count) => count.toLocaleString("en"));
  shown.textContent = `${matched} of ${all} rows${more.hidden ? "" : `; the first ${listed} are shown`}`;
}

function offer(name, values) {
  for (const value of [...new Set(values)].filter(Boolean).sort()) form.elements[name].add(new Option(value, value));
}

shown.textContent = "Loading the rows. This needs a browser from 2023 or later.";
const data = await unpack(document.getElementById("data").textContent);
const kernels = data.kernels;
const texts = new Map(Object.entries(data.texts));
for (const kernel of kernels) {
  kernel.failures = kernel.findings.filter((one) => one.severity !== "note");
  kernel.gates = [...new Set(kernel.failures.map((one) => one.gate))];
  const said = kernel.findings.flatMap((one) => [one.gate, one.message, one.cause, one.input]);
  kernel.words = [kernel.id, kernel.problem, kernel.language, kernel.reason, ...said].join("\n").toLowerCase();
}
offer("verdict", kernels.map((kernel) => kernel.verdict));
offer("gate", kernels.flatMap((kernel) => kernel.gates));
offer("operation", kernels.map((kernel) => kernel.operation));
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", () => {
  body.replaceChildren();
  extend();
});
more.addEventListener("click", extend);
addEventListener("resize", () => body.querySelectorAll(".detail td").forEach((cell) => (cell.colSpan = columns())));
extend();
