// Conversations in IndexedDB, which has room for pictures where localStorage has not.

const STORE = "conversations";
let connection;

function connect() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("unpad", 1);
    request.onupgradeneeded = () => {
      const store = request.result.createObjectStore(STORE, { keyPath: "id" });
      store.createIndex("list", ["updated", "title"]); // lists them without reading their pictures
    };
    request.onsuccess = () => {
      request.result.onclose = () => (connection = null);
      request.result.onversionchange = () => request.result.close(); // for a newer page's upgrade
      resolve(request.result);
    };
    request.onerror = () => reject(request.error);
  });
}

/** Resolves when the transaction has committed: only then is a full disk known. */
async function transact(mode, work) {
  connection ??= await connect();
  const transaction = connection.transaction(STORE, mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const [result] = await Promise.all([work(transaction.objectStore(STORE)), committed]);
  return result;
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

export const get = (id) => transact("readonly", (store) => resultOf(store.get(id)));

export const remove = (id) => transact("readwrite", (store) => resultOf(store.delete(id)));

/** Each conversation's id, title and time. */
export function list() {
  return transact("readonly", async (store) => {
    const found = [];
    const request = store.index("list").openKeyCursor();
    for (let cursor; (cursor = await resultOf(request)); cursor.continue()) {
      found.push({ id: cursor.primaryKey, updated: cursor.key[0], title: cursor.key[1] });
    }
    return found;
  });
}

/** False, with nothing written, if another tab has stored a revision that this one has not seen. */
export async function put(conversation) {
  const revision = conversation.revision + 1;
  const written = await transact("readwrite", async (store) => {
    const stored = await resultOf(store.get(conversation.id));
    if (stored && stored.revision !== conversation.revision) return false;
    store.put({ ...conversation, revision });
    return true;
  });
  if (written) conversation.revision = revision;
  return written;
}
