-- What both scripts begin with. A segment is one stream entry, which is always pending in the group: for
-- the run that holds it, or for the consumer "free:<key id>". Its blocks are in a hash, so that listing and
-- claiming never copy them, and so that they can be rewritten or evicted while the entry keeps its place.

local STREAMS = { live = KEYS[1], dead = KEYS[2] }
local IDS, BLOCKS, MARKS, ALIVE, OUSTED, CALLS, RUNS, DAMAGED, RESERVED = unpack(KEYS, 3)
local GROUP, FREE = 'holders', 'free:'

local call = redis.call
local time = call('TIME') -- the server's clock is the only one that decides who is alive
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function exists(stream)
  return call('EXISTS', stream) == 1
end

local function stored_bytes(name)
  local size = call('HSTRLEN', BLOCKS, name)
  return size > 0 and size + OVERHEAD or 0
end

local function label_of(entry)
  local fields = entry[2]
  return {
    id = entry[1], name = fields[2], summary = fields[4], rank = fields[6], key_id = fields[8],
    newest = tonumber(fields[10]), size = tonumber(fields[12]),
  }
end

local function row_of(label)
  local name = label.name
  return { name, label.summary, label.rank, label.key_id, stored_bytes(name), call('HGET', MARKS, name) or '' }
end

local function holder_of(stream, id)
  local found = exists(stream) and call('XPENDING', stream, GROUP, id, id, 1)[1]
  return found and found[2]
end

