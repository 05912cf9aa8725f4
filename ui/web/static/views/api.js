// The OpenAPI schema, as a reference.
import { get } from "../api.js";
import { badge, fold, note } from "../controls.js";
import { fill, h } from "../dom.js";

export default async function (main, _, leaving) {
  const schema = await get("openapi.json", {}, leaving);
  const operations = Object.entries(schema.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => ({ path, method, ...operation })),
  );
  const sections = [...Map.groupBy(operations, (operation) => operation.tags[0])].map(([tag, members]) => [
    h("h2", tag),
    members.map((operation) => entry(operation, schema.components.schemas)),
  ]);
  const about = note(
    "All that this page does, it does through these calls. The schema is at ",
    h("code", "/api/openapi.json"),
    ".",
  );
  fill(main, h("div.reference", h("div.stack.narrow", h("h1", "REST API"), about, sections)));
}

const described = (text) => (text ?? "").split("`").map((part, index) => (index % 2 ? h("code", part) : part));

function entry(operation, schemas) {
  const resolved = (schema) => (schema?.$ref ? schemas[schema.$ref.split("/").at(-1)] : schema);
  const fieldsOf = (body) => {
    const whole = resolved(Object.values(body?.content ?? {})[0]?.schema);
    const { properties = {}, required = [] } = resolved(whole?.items) ?? whole ?? {};
    return Object.entries(properties).map(([name, schema]) => ({ name, schema, required: required.includes(name) }));
  };
  const [status, response] = Object.entries(operation.responses)[0];
  const [first, ...rest] = operation.description.split("\n\n");
  const draw = () =>
    h(
      "div.stack",
      rest.map((paragraph) => h("p", described(paragraph))),
      table("Parameters", operation.parameters ?? [], true),
      table(`Body, as ${Object.keys(operation.requestBody?.content ?? {})[0]}`, fieldsOf(operation.requestBody), true),
      table(`Response ${status}`, fieldsOf(response)) ?? h("h3", `Response ${status}`),
    );
  const method = badge(operation.method.toUpperCase(), { get: "plain", post: "good", delete: "bad" }[operation.method]);
  return h("div.card.slim", fold([method, " ", h("code", h("b", operation.path)), note(described(first))], draw));
}

function table(title, fields, marksRequired = false) {
  const row = ({ name, schema, required }) =>
    h(
      "tr",
      h("td", h("code", name)),
      h("td.note", typeOf(schema), marksRequired && required && ", required"),
      h("td", described(schema.description)),
    );
  return fields.length ? h("div", h("h3", title), h("table", h("tbody", fields.map(row)))) : null;
}

function typeOf(schema) {
  if (schema.anyOf)
    return schema.anyOf
      .filter((one) => one.type !== "null")
      .map(typeOf)
      .join(" or ");
  if (schema.type === "array") return `list of ${typeOf(schema.items ?? {})}`;
  return (
    schema.enum?.join(", ") ??
    schema.$ref?.split("/").at(-1) ??
    (schema.contentMediaType ? "file" : (schema.type ?? "any"))
  );
}
