// Addresses are worked out from the page's own, so that they hold under any prefix or proxy.
const holder = document.getElementById("docs");
const root = new URL(holder.dataset.root, location.origin + location.pathname).href;

fetch(root + holder.dataset.document)
  .then(async (reply) => {
    const spec = await reply.json();
    if (!reply.ok) throw new Error(spec.error);
    spec.servers = [{ url: root.replace(/\/$/, "") }];
    SwaggerUIBundle({ domNode: holder, spec, validatorUrl: null, tryItOutEnabled: true, deepLinking: true });
  })
  .catch((error) => {
    holder.textContent = `The API's description could not be loaded: ${error.message}`;
  });
