-- Prints the grants for what healthmon reads of Airflow 2.6 to 3.4. Apply them, and again after an upgrade of Airflow:
--     mysql --skip-column-names airflow < airflow-mysql.sql | mysql airflow
-- First: CREATE USER healthmon IDENTIFIED BY '...';
-- Columns are named one by one, which keeps run configs, executor configs and deferral arguments out of reach.
-- Those that a release lacks are passed over.
SELECT CONCAT('GRANT SELECT (`', GROUP_CONCAT(column_name SEPARATOR '`, `'), '`) ON `', table_name, '` TO healthmon;')
FROM information_schema.columns
WHERE table_schema = DATABASE() AND (
    table_name = 'dag' AND column_name IN ('dag_id', 'is_paused', 'is_draining', 'is_active', 'is_stale',
        'has_import_errors', 'owners', 'bundle_name', 'fileloc', 'relative_fileloc', 'schedule_interval',
        'timetable_summary', 'max_active_runs', 'next_dagrun_create_after')
    OR table_name = 'dag_run' AND column_name IN ('id', 'dag_id', 'run_id', 'run_type', 'state', 'execution_date',
        'logical_date', 'run_after', 'data_interval_end', 'created_at', 'queued_at', 'start_date', 'end_date',
        'updated_at', 'clear_number', 'triggered_by', 'created_dag_version_id')
    OR table_name = 'task_instance' AND column_name IN ('id', 'dag_id', 'run_id', 'task_id', 'map_index', 'region_id',
        'region_index', 'working_set', 'state', 'start_date', 'end_date', 'try_number', 'max_tries', 'pool',
        'pool_slots', 'queued_dttm')
    OR table_name = 'task_instance_history' AND column_name IN ('dag_id', 'run_id', 'task_id', 'map_index', 'state',
        'start_date', 'end_date', 'try_number', 'max_tries')
    OR table_name = 'task_fail' AND column_name IN ('dag_id', 'run_id', 'task_id', 'map_index', 'start_date',
        'end_date')
    OR table_name = 'task_reschedule' AND column_name IN ('id', 'ti_id', 'dag_id', 'run_id', 'task_id', 'map_index',
        'start_date')
    OR table_name = 'serialized_dag' AND column_name IN ('dag_id', 'dag_version_id', 'dag_hash', 'created_at',
        'last_updated', 'data', 'data_compressed')
    OR table_name = 'dag_version' AND column_name IN ('id', 'dag_id')
    OR table_name = 'dag_tag' AND column_name IN ('dag_id', 'name')
    OR table_name = 'import_error' AND column_name IN ('bundle_name', 'filename', 'stacktrace')
    OR table_name = 'log' AND column_name IN ('id', 'dttm', 'event', 'dag_id', 'run_id', 'execution_date', 'extra')
    OR table_name = 'job' AND column_name IN ('job_type', 'state', 'hostname', 'latest_heartbeat')
    OR table_name = 'slot_pool' AND column_name IN ('pool', 'slots', 'include_deferred')
    OR table_name = 'task_outlet_dataset_reference' AND column_name IN ('dag_id', 'dataset_id')
    OR table_name = 'dag_schedule_dataset_reference' AND column_name IN ('dag_id', 'dataset_id')
    OR table_name = 'task_outlet_asset_reference' AND column_name IN ('dag_id', 'asset_id')
    OR table_name = 'dag_schedule_asset_reference' AND column_name IN ('dag_id', 'asset_id')
)
GROUP BY table_name;
