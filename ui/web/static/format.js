export function number(value) {
  if (typeof value !== "number") return value ?? "–";
  if (value !== 0 && Math.abs(value) < 1e-3) return value.toExponential(1);
  return value.toLocaleString(
    "en",
    Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 },
  );
}

export const signed = (value) => (value > 0 ? "+" : "") + number(value);
export const percent = (share) => (typeof share === "number" ? `${+(share * 100).toFixed(1)}%` : number(share));
export const words = (name) => String(name).replaceAll("_", " ");
export const count = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
export const text = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null));

export function ago(seconds) {
  const minutes = Math.floor((Date.now() / 1000 - seconds) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 48 * 60 ? `${Math.floor(minutes / 60)} h ago` : `${Math.floor(minutes / 1440)} days ago`;
}
