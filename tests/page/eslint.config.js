// @ts-check
// Run from the repository's root, to which the paths are relative.
import js from "@eslint/js";
import globals from "globals";

const markupSinks = ["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe", "srcdoc"];

export default [
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: {
      eqeqeq: "error",
      "prefer-const": "error",
      "no-eval": "error",
      "no-new-func": "error",
      "no-restricted-properties": [
        "error",
        ...markupSinks.map((property) => ({ property, message: "Labels must stay text." })),
      ],
    },
  },
  { files: ["tests/page/**"], languageOptions: { globals: globals.node } },
];
