import { defineConfig } from "vite";

export default defineConfig({
  build: { chunkSizeWarningLimit: 1000 },
  // `npx vite` serves the page with hot reloading, and forwards API requests to app.py.
  server: { proxy: { "/api": "http://127.0.0.1:8000" } },
});
