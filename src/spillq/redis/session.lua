-- One call of a session. XACK, XDEL and XCLAIM do not ask who holds an entry, so each operation here does.
-- Returns { in step, result }. A session is out of step when others have touched what it holds, or when the
-- server has missed or forgotten one of its calls; it then audits its segments.

local operation, me, my_key, serial = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local patience, may_oust, process, unwanted = tonumber(ARGV[5]), ARGV[6] == '1', ARGV[7], ARGV[8]
local reservation = ARGV[9] -- every call repeats it, so it comes back after a silence or a loss of data
local FIRST_ARGUMENT = 10

local ALL, PAGE = 2147483647, 16
local CLAIM_SEGMENTS, CLAIM_BYTES = 8, 4194304 -- little enough that other consumers get their share
local REMEMBER_OUSTED = 7 * 86400000

local function stream_of(name)
  return STREAMS[name:sub(1, 4)]
end

local function label_at(stream, id)
  return label_of(call('XRANGE', stream, id, id)[1])
end

local function pending(stream, holder, count)
  return exists(stream) and call('XPENDING', stream, GROUP, '-', '+', count, holder) or {}
end

local function give(stream, id, holder)
  call('XCLAIM', stream, GROUP, holder, 0, id, 'FORCE', 'JUSTID')
end

local function set_free(stream, id)
  give(stream, id, FREE .. label_at(stream, id).key_id)
end

local function is_free(holder)
  return holder:sub(1, #FREE) == FREE
end

-- Returns a segment's holder and its stream id.
local function find(name)
  local id = call('HGET', IDS, name)
  return id and holder_of(stream_of(name), id), id
end

-- Sets or deletes a segment's field in BLOCKS or MARKS, and keeps the lane's usage in step.
local function put(hash, name, data)
  local before = stored_bytes(name) + call('HSTRLEN', MARKS, name)
  if data then
    call('HSET', hash, name, data)
  else
    call('HDEL', hash, name)
  end
  call('HINCRBY', BLOCKS, 'used', stored_bytes(name) + call('HSTRLEN', MARKS, name) - before)
end

local function used()
  return (call('HGET', BLOCKS, 'used') or 0) + (call('HGET', DAMAGED, 'used') or 0)
end

-- Also ends the reservations of silent runs, since in a lane without consumers nobody ousts them.
local function reserved_by_others()
  local total, fields = 0, call('HGETALL', RESERVED)
  for i = 1, #fields, 2 do
    local run = fields[i]
    if tonumber(call('ZSCORE', ALIVE, run) or 0) < now then
      call('HDEL', RESERVED, run)
    elseif run ~= me then
      total = total + fields[i + 1]
    end
  end
  return total
end

-- DAMAGED keeps its own count of bytes, so that deleting it by hand frees the room. Its segments are
-- numbered, since a name comes again when a lost copy is written again.
local function set_aside(label)
  local name, blocks = label.name, call('HGET', BLOCKS, label.name)
  if blocks then
    local n, marks = call('HINCRBY', DAMAGED, 'added', 1), call('HGET', MARKS, name) or ''
    call('HSET', DAMAGED, n .. ':name', name, n .. ':summary', label.summary, n .. ':key', label.key_id,
      n .. ':newest', label.newest, n .. ':marks', marks, n .. ':blocks', blocks)
    call('HINCRBY', DAMAGED, 'used', #blocks + #marks + OVERHEAD)
  end
end

-- Returns whether it removed a segment. Expiry trims too, and must spare what is still young.
local function trim_set_aside(before)
  local n = (call('HGET', DAMAGED, 'removed') or 0) + 1
  if not exists(DAMAGED) or tonumber(call('HGET', DAMAGED, n .. ':newest') or 0) >= before then
    return false
  end
  local size = call('HSTRLEN', DAMAGED, n .. ':blocks') + call('HSTRLEN', DAMAGED, n .. ':marks') + OVERHEAD
  call('HDEL', DAMAGED, n .. ':name', n .. ':summary', n .. ':key', n .. ':newest', n .. ':marks', n .. ':blocks')
  call('HINCRBY', DAMAGED, 'used', -size)
  if call('HINCRBY', DAMAGED, 'removed', 1) >= tonumber(call('HGET', DAMAGED, 'added') or 0) then
    call('DEL', DAMAGED)
  end
  return true
end

-- The sign of a run's last serial number is the flag.
local function put_out_of_step(holder)
  call('HSET', CALLS, holder, -math.abs(call('HGET', CALLS, holder) or 1))
end

local function note_taken_from(holder)
  call('ZADD', OUSTED, now, holder)
  put_out_of_step(holder)
end

-- A run's report stays for as long as the run or one of its segments does.
local function forget_if_over(run)
  if tonumber(call('HGET', RUNS, 'segments:' .. run) or 0) <= 0 and not call('ZSCORE', ALIVE, run) then
    call('HDEL', RUNS, 'segments:' .. run, 'report:' .. run)
  end
end

local function remove(name)
  local holder, id = find(name)
  if holder then
    call('XACK', stream_of(name), GROUP, id)
    call('XDEL', stream_of(name), id)
    if holder ~= me and not is_free(holder) then
      note_taken_from(holder)
    end
  end
  if id then
    local run = name:match('^%a+:%d+:(.*)$')
    put(BLOCKS, name, nil)
    call('HDEL', IDS, name)
    put(MARKS, name, nil)
    call('HINCRBY', RUNS, 'segments:' .. run, -1)
    forget_if_over(run)
  end
end

-- Losses that the receiver has yet to hear of are counted as "entries events bytes".
local function counts_of(text)
  local entries, events, size = (text or '0 0 0'):match('(%S+) (%S+) (%S+)')
  return { tonumber(entries), tonumber(events), tonumber(size) }
end

local function plus(left, right, sign)
  return { left[1] + sign * right[1], left[2] + sign * right[2], left[3] + sign * right[3] }
end

-- Moves a run's count, the free one and `change` into the field `to`. Returns the sum.
local function gather_lost(run, change, to)
  local own, free = unpack(call('HMGET', RUNS, 'lost:' .. run, 'lost'))
  local sum = plus(plus(counts_of(own), counts_of(free), 1), change, 1)
  call('HDEL', RUNS, 'lost:' .. run, 'lost')
  if sum[1] <= 0 then -- below zero if the run was ousted while it told them
    return counts_of()
  end
  sum = { sum[1], math.max(sum[2], 0), math.max(sum[3], 0) }
  call('HSET', RUNS, to, string.format('%d %d %d', unpack(sum)))
  return sum
end

-- Frees all that a run holds. Returns whether it held anything.
local function retire(run)
  local held = false
  for _, stream in pairs(STREAMS) do
    for _, entry in ipairs(pending(stream, run, ALL)) do
      held = true
      set_free(stream, entry[1])
    end
    if exists(stream) then
      call('XGROUP', 'DELCONSUMER', stream, GROUP, run)
    end
  end
  call('ZREM', ALIVE, run)
  call('HDEL', RESERVED, run)
  gather_lost(run, counts_of(), 'lost')
  call('HDEL', RUNS, 'process:' .. run, 'key:' .. run, 'balance:' .. run)
  forget_if_over(run)
  return held
end

local function silent_runs()
  return may_oust and call('ZRANGEBYSCORE', ALIVE, '-inf', now - 1) or {}
end

local function oust_the_silent()
  for _, run in ipairs(silent_runs()) do
    if retire(run) then
      note_taken_from(run)
    else
      call('HDEL', CALLS, run)
    end
  end
  for _, run in ipairs(call('ZRANGEBYSCORE', OUSTED, '-inf', now - REMEMBER_OUSTED)) do
    call('ZREM', OUSTED, run)
    call('HDEL', CALLS, run)
  end
end

local function is_before(left, right)
  local left_ms, left_n = left:match('(%d+)-(%d+)')
  local right_ms, right_n = right:match('(%d+)-(%d+)')
  if left_ms == right_ms then
    return tonumber(left_n) < tonumber(right_n)
  end
  return tonumber(left_ms) < tonumber(right_ms)
end

local operations = {}

-- Returns the run's rank, or 0 if the limit leaves no room.
function operations.append(name, summary, rank, newest, size, limit, data)
  local stream = stream_of(name)
  remove(name)
  if limit ~= '' and used() + reserved_by_others() + #data + OVERHEAD > tonumber(limit) then
    return 0
  end
  if rank == '0' then -- from the server's time, so that ranks go on rising after it has lost its data
    rank = string.format('%d', math.max(now, (call('HGET', IDS, 'rank') or 0) + 1))
    call('HSET', IDS, 'rank', rank)
  end
  if not exists(stream) then
    call('XGROUP', 'CREATE', stream, GROUP, '$', 'MKSTREAM')
  end
  local id = call('XADD', stream, '*', 'name', name, 'summary', summary, 'rank', rank, 'key', my_key,
    'newest', newest, 'size', size)
  give(stream, id, me)
  put(BLOCKS, name, data)
  call('HSET', IDS, name, id)
  call('HINCRBY', RUNS, 'segments:' .. me, 1)
  return tonumber(rank)
end

function operations.check(name)
  return find(name) == me and stored_bytes(name) or 0
end

function operations.mark(name, marks)
  if find(name) ~= me then
    return 0
  end
  put(MARKS, name, marks)
  return 1
end

function operations.rewrite(name, data)
  if operations.check(name) == 0 then
    return 0
  end
  put(BLOCKS, name, data)
  return stored_bytes(name)
end

function operations.delete(name, damaged)
  local holder, id = find(name)
  if holder == me then
    if damaged == '1' then
      set_aside(label_at(stream_of(name), id))
    end
    remove(name)
  end
end

function operations.release(names)
  for name in names:gmatch('%S+') do
    local holder, id = find(name)
    if holder == me then
      set_free(stream_of(name), id)
    end
  end
end

function operations.claim(kind)
  oust_the_silent()
  local stream, ids, rows, size = STREAMS[kind], {}, {}, 0
  for _, key_id in ipairs(my_key == '' and { '' } or { '', my_key }) do
    for _, entry in ipairs(pending(stream, FREE .. key_id, kind == 'dead' and ALL or CLAIM_SEGMENTS)) do
      ids[#ids + 1] = entry[1]
    end
  end
  table.sort(ids, is_before)
  for _, id in ipairs(ids) do
    if kind == 'live' and (#rows >= CLAIM_SEGMENTS or size >= CLAIM_BYTES) then
      break
    end
    local label = label_at(stream, id)
    give(stream, id, me)
    call('HSET', IDS, label.name, id) -- in case the server has evicted that hash
    rows[#rows + 1] = row_of(label)
    size = size + label.size
  end
  return rows
end

-- Only the blocks go. The entry stays until its holder has counted the loss, so that a lost reply or a
-- holder's death cannot hide it. Returns nothing, an empty list if another run counts it, or a row.
function operations.trim(kind, before)
  oust_the_silent()
  if kind == 'dead' and trim_set_aside(tonumber(before)) then
    return {}
  end
  local stream, from, seen, oldest, holder = STREAMS[kind], '-', 0, nil, nil
  while seen < PAGE and exists(stream) do -- hosts append slightly out of order, so a few are compared
    local page = call('XPENDING', stream, GROUP, from, '+', PAGE)
    if #page == 0 then
      break
    end
    for _, entry in ipairs(page) do
      local label = entry[2] ~= me and label_at(stream, entry[1])
      if label and (is_free(entry[2]) or stored_bytes(label.name) > 0) then
        seen = seen + 1
        if label.newest < (oldest and oldest.newest or tonumber(before)) then
          oldest, holder = label, entry[2]
        end
      end
    end
    from = '(' .. page[#page][1]
  end
  if not oldest then
    return nil
  end
  put(BLOCKS, oldest.name, nil)
  if not is_free(holder) then
    put_out_of_step(holder)
    return {}
  end
  give(stream, oldest.id, me)
  return row_of(oldest)
end

function operations.usage()
  local memory = redis.pcall('INFO', 'memory') -- an ACL may forbid it
  return { used(), reserved_by_others(), type(memory) == 'string' and memory or '' }
end

-- Returns whether a claim may find something, whether something needs another key, and whether any is set aside.
function operations.poll()
  local claimable, foreign = 0, 0
  for _, holder in ipairs(exists(STREAMS.live) and call('XPENDING', STREAMS.live, GROUP)[4] or {}) do
    if holder[1] == FREE or holder[1] == FREE .. my_key then
      claimable = 1
    elseif is_free(holder[1]) then
      foreign = 1
    end
  end
  return { #silent_runs() > 0 and 1 or claimable, foreign, call('EXISTS', DAMAGED) }
end

-- Frees what the session holds without knowing it. Returns when something was last taken from it, and what
-- has become of each of the named segments that it no longer has.
function operations.audit(names)
  local known, lost = {}, {}
  for name in names:gmatch('%S+') do
    local holder, id = find(name)
    if holder == me then
      known[stream_of(name) .. id] = true
    end
    if holder ~= me or stored_bytes(name) == 0 then
      lost[#lost + 1] = { name, holder == me and 'evicted' or holder and 'taken' or 'missing' }
    end
  end
  for _, stream in pairs(STREAMS) do
    for _, entry in ipairs(pending(stream, me, ALL)) do
      if not known[stream .. entry[1]] then
        set_free(stream, entry[1])
      end
    end
  end
  return { call('ZSCORE', OUSTED, me) or '', lost }
end

-- The server's own note of the last balance comes first, since a reply may have been lost.
function operations.tally(keep, balance, answered)
  local last = call('HGET', RUNS, 'balance:' .. me) or answered
  if balance ~= last then
    call('HSET', RUNS, 'balance:' .. me, balance)
  end
  local sum = gather_lost(me, plus(counts_of(balance), counts_of(last), -1), keep == '1' and 'lost:' .. me or 'lost')
  return keep == '1' and sum or counts_of()
end

function operations.publish(report)
  call('HSET', RUNS, 'report:' .. me, report)
end

function operations.close()
  retire(me)
  call('ZREM', OUSTED, me)
  call('HDEL', CALLS, me)
end

local last = tonumber(call('HGET', CALLS, me) or 0)
if serial <= math.abs(last) then
  return redis.error_reply('ERR a later call has overtaken this one')
end

-- A server that is out of memory refuses a script at its first write, unless that write needs no memory.
-- Appends have to be refused, and everything that drains the lane has to go on.
if operation == 'append' then
  call('HINCRBY', BLOCKS, 'used', 0)
else
  call('HDEL', CALLS, '')
end

call('HSET', CALLS, me, serial)
if call('ZADD', ALIVE, now + patience, me) == 1 then
  call('HSET', RUNS, 'process:' .. me, process, 'key:' .. me, my_key)
end
if reservation == '0' then
  call('HDEL', RESERVED, me)
else
  call('HSET', RESERVED, me, reservation)
end
for name in unwanted:gmatch('%S+') do
  remove(name)
end
return { last == serial - 1 and 1 or 0, operations[operation](unpack(ARGV, FIRST_ARGUMENT)) or false }
