-- All that healthmon reads of DolphinScheduler 2.0 to 3.4, on MySQL or MariaDB. Tables and columns differ between
-- versions, so this query prints the GRANT statements that fit yours. After
--     create user healthmon identified by '...';
-- run
--     mysql -N dolphinscheduler < dolphinscheduler-mysql.sql | mysql dolphinscheduler
-- Run it again after an upgrade. Tables that hold passwords, scripts or variables are granted by column.
select concat('grant select on `', table_name, '` to healthmon;')
from information_schema.tables
where table_schema = database() and replace(lower(table_name), 'workflow', 'process') in (
    'qrtz_scheduler_state', 'qrtz_triggers', 't_ds_jdbc_registry_client_heartbeat', 't_ds_jdbc_registry_data',
    't_ds_mysql_registry_data', 't_ds_process_task_relation_log', 't_ds_project', 't_ds_relation_process_instance',
    't_ds_relation_sub_process', 't_ds_schedules', 't_ds_task_group', 't_ds_task_group_queue')
union all
select concat('grant select (', group_concat(concat('`', column_name, '`')), ') on `', table_name, '` to healthmon;')
from information_schema.columns
where table_schema = database() and find_in_set(
    replace(lower(column_name), 'workflow', 'process'),
    case replace(lower(table_name), 'workflow', 'process')
        when 't_ds_user' then 'id,user_name'
        when 't_ds_process_definition' then
            'code,version,name,project_code,user_id,release_state,execution_type,update_time'
        when 't_ds_process_definition_log' then 'id,code,name,project_code'
        when 't_ds_task_definition_log' then
            'code,version,task_type,task_params,flag,timeout,timeout_flag,timeout_notify_strategy'
        when 't_ds_process_instance' then
            'id,name,process_definition_code,process_definition_version,project_code,state,state_history,'
            'start_time,end_time,restart_time,schedule_time,command_start_time,run_times,command_type,'
            'command_param,history_cmd,is_sub_process,dry_run,test_flag,failure_strategy,task_depend_type'
        when 't_ds_task_instance' then
            'id,name,process_instance_id,task_code,task_type,state,flag,submit_time,start_time,end_time,'
            'retry_times,max_retry_times,is_cache,task_group_id,first_submit_time'
        when 't_ds_command' then 'process_definition_code,command_type,schedule_time,start_time,update_time'
        when 't_ds_error_command' then 'process_definition_code,command_type,schedule_time'
    end)
group by table_name;
