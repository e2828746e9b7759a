import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";

export default defineConfig([
  globalIgnores([".venv", "build"]),
  {
    files: ["torchsal/review/page/*.js"],
    extends: [js.configs.recommended],
    languageOptions: { globals: globals.browser },
    // Names must stay text.
    rules: { "no-restricted-properties": ["error", { property: "innerHTML" }, { property: "insertAdjacentHTML" }] },
  },
]);
