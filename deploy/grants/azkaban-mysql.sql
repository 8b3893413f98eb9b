-- What healthmon reads of Azkaban 3.x and 4.x. Create the user first, then run this in Azkaban's database:
--   mysql azkaban < azkaban-mysql.sql

GRANT SELECT ON execution_flows TO healthmon;
GRANT SELECT ON project_flows TO healthmon;
GRANT SELECT ON triggers TO healthmon;
GRANT SELECT (id, name, active, version, last_modified_by) ON projects TO healthmon;

-- Optional. The other columns of execution_jobs hold job properties, and so passwords.
GRANT SELECT (exec_id, attempt, status) ON execution_jobs TO healthmon;
GRANT SELECT ON executors TO healthmon;
