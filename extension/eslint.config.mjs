import js from "@eslint/js";
import typescript from "typescript-eslint";

export default typescript.config({ ignores: ["lib", "prebuilt"] }, js.configs.recommended, {
  files: ["src/**/*.ts"],
  extends: [typescript.configs.recommendedTypeChecked],
  languageOptions: { parserOptions: { projectService: true } },
  rules: {
    // Lumino's signals take a method together with its object.
    "@typescript-eslint/unbound-method": "off",
    // A report is untrusted data: it reaches the page only as text nodes, or through the sanitiser.
    "no-restricted-properties": [
      "error",
      { property: "innerHTML" },
      { property: "outerHTML" },
      { property: "insertAdjacentHTML" },
    ],
  },
});
