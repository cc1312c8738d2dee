-- One page of this node's keys. A script, because only a key can choose a Cluster's node.
--
-- KEYS[1]  any key of the node; it is not read
-- ARGV[1]  the cursor
-- ARGV[2]  the pattern
return redis.call('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', 1000)
