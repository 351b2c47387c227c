import { defineConfig } from "@playwright/test";

export default defineConfig({
  outputDir: "../test-results",
  reporter: "list",
  forbidOnly: Boolean(process.env.CI),
  workers: 1,
  // Tests wait on conditions, so these limits cost time only when something is broken.
  timeout: 180_000,
  globalTimeout: 15 * 60_000,
  expect: { timeout: 60_000 },
  projects: [
    { name: "client", testMatch: ["extension/*.spec.ts", "syntaxes/*.spec.ts"] },
    { name: "editor", testMatch: "editor/*.spec.ts" },
  ],
});
