-- What healthmon reads of XXL-JOB 2.2 to 3.5. Create the user first, then run this in XXL-JOB's database:
--   mysql xxl_job < xxljob-mysql.sql
-- Run it again after an upgrade of XXL-JOB.

-- By column, to leave out executor_param, glue_source and access_token, which hold secrets.
GRANT SELECT (id, job_id, executor_sharding_param, executor_fail_retry_count, trigger_time, trigger_code, trigger_msg,
              handle_time, handle_code, handle_msg) ON xxl_job_log TO healthmon;

-- The columns of these two tables differ by version, so each statement is built from the columns that exist.
SELECT CONCAT('GRANT SELECT (', GROUP_CONCAT(column_name), ') ON xxl_job_info TO healthmon') INTO @statement
FROM information_schema.columns
WHERE table_schema = DATABASE() AND table_name = 'xxl_job_info' AND column_name IN ('id', 'job_group', 'job_desc',
    'name', 'author', 'update_time', 'executor_handler', 'child_jobid', 'trigger_status', 'trigger_last_time',
    'trigger_next_time', 'job_cron', 'schedule_type', 'schedule_conf');
PREPARE grant_statement FROM @statement;
EXECUTE grant_statement;

SELECT CONCAT('GRANT SELECT (', GROUP_CONCAT(column_name), ') ON xxl_job_group TO healthmon') INTO @statement
FROM information_schema.columns
WHERE table_schema = DATABASE() AND table_name = 'xxl_job_group'
    AND column_name IN ('id', 'app_name', 'address_type', 'update_time');
PREPARE grant_statement FROM @statement;
EXECUTE grant_statement;

-- Optional: executors' heartbeats, and the evidence for schedule_timezone.
GRANT SELECT ON xxl_job_registry TO healthmon;
GRANT SELECT ON xxl_job_log_report TO healthmon;
