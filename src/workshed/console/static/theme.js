// The color theme. It follows the system until the user overrides it.

const THEME_STORAGE_KEY = "workshed.theme";

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME_STORAGE_KEY) ?? "";
}

/** Toggles the theme. Selecting the system's theme removes the override. */
export function switchTheme() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const nextTheme = (localStorage.getItem(THEME_STORAGE_KEY) ?? systemTheme) === "dark" ? "light" : "dark";
  if (nextTheme === systemTheme) localStorage.removeItem(THEME_STORAGE_KEY);
  else localStorage.setItem(THEME_STORAGE_KEY, nextTheme);
  applyTheme();
}
